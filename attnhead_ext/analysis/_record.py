"""Recording statistics and patterns while a model runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnhead_ext.analysis._model import Attached, Names
from attnhead_ext.analysis._queries import Queries, QueryFinder, measure
from attnhead_ext.analysis._tables import Scores
from attnhead_ext.autograd import chosen_pattern
from attnhead_ext.hf import Layer
from attnhead_ext.spec import HeadStats, checked_integers, wanted_statistics

if TYPE_CHECKING:
    from attnhead_ext.hf import Call

_MEANS = ("entropy", "max_logit", "target_mass")


@dataclass(frozen=True)
class _Step:
    """One call of one layer. Its keys are those from `keys.start` that were in use."""

    queries: Queries
    keys: slice
    stats: HeadStats
    patterns: Tensor | None


class Recording:
    """Per-token results are of the latest batch, with any steps of generation joined.

    Tokens are numbered by their position. Padding has NaN, an argmax of -1 and no weights.
    """

    def __init__(
        self,
        attached: Attached,
        patterns: Names,
        stats: Iterable[str] | None,
        targets: Tensor | None,
    ) -> None:
        if targets is not None:
            targets = checked_integers("targets", targets, targets).long()
            targets = targets.to(attached.model.device)
            if targets.ndim not in (1, 2):
                raise ValueError(
                    f"targets has shape {list(targets.shape)}, "
                    "and must be [tokens] or [batch, tokens]"
                )
        self._attached, self._patterns, self._targets = (
            attached,
            attached.by_layer(patterns),
            targets,
        )
        self._wanted = wanted_statistics(stats, targets is not None)
        self._heads = [layer.heads for layer in attached.layers]
        self._find_queries = QueryFinder()
        self._steps: dict[int, list[_Step]] = {}
        self._totals: dict[str, dict[int, Tensor]] = {x: {} for x in _MEANS if x in self._wanted}

    def summary(self) -> Scores:
        """Each head's mean entropy, max_logit and target_mass, over every query recorded."""
        self._require_unpruned_since()
        if not self._steps:
            raise ValueError("nothing was recorded: run the model inside the with block")
        grids = {
            name: self._attached.grid({index: x[0] / x[1] for index, x in totals.items()})
            for name, totals in self._totals.items()
        }
        return Scores(grids, {"description": "Means over the recorded queries, without padding."})

    def stats(self, name: str | int) -> HeadStats:
        """Each [batch, tokens] for a head, or [batch, heads, tokens] for a layer's number."""
        self._require_unpruned_since()
        index, place = (name, slice(None)) if isinstance(name, int) else self._attached.locate(name)
        steps = self._steps_of(index)
        joined = {field: _joined(steps, field, place) for field in self._wanted}
        return HeadStats(*map(joined.get, HeadStats._fields))

    def pattern(self, name: str) -> Tensor:
        """[batch, queries, keys]"""
        self._require_unpruned_since()
        index, place = self._attached.locate(name)
        if place not in self._patterns.get(index, ()):
            raise ValueError(f"the pattern of {name} was not recorded: list it in `patterns`")
        steps, own = self._steps_of(index), self._patterns[index].index(place)
        parts = [step.patterns[:, own] for step in steps if step.patterns is not None]
        last = steps[-1]
        pattern = parts[0].new_zeros(len(parts[0]), last.queries.positions.stop, last.keys.stop)
        for step, part in zip(steps, parts, strict=True):
            pattern[:, step.queries.positions, step.keys] = part
        return pattern

    def __repr__(self) -> str:
        return repr(self.summary()) if self._steps else "A recording with nothing in it yet"

    @torch.no_grad()
    def _hook(self, layer: Layer, call: "Call", _: Tensor) -> None:
        queries = self._find_queries(layer, call)
        queries = queries._replace(first=queries.start)
        targets, visible = self._targets_of(queries), call.visible
        used = call.k.shape[-2] if visible.kv_lengths is None else int(visible.kv_lengths)
        stats = HeadStats(*[None] * len(HeadStats._fields))
        if self._wanted:
            stats = measure(call, queries, self._wanted, targets)
        if stats.key_mass is not None and used < call.k.shape[-2]:
            stats = stats._replace(key_mass=stats.key_mass[..., :used].clone())
        patterns = None
        if layer.index in self._patterns:
            patterns = chosen_pattern(call.problem(may_pack=False), self._patterns[layer.index])
            patterns = patterns[..., :used].masked_fill_(~queries.real[:, None, :, None], 0)

        steps = self._steps.setdefault(layer.index, [])
        if steps and len(steps[-1].queries.real) != len(queries.real):
            steps.clear()
        while steps and steps[-1].queries.start >= queries.start:
            steps.pop()
        keys = slice(visible.first_key, visible.first_key + used)
        steps.append(_Step(queries, keys, stats, patterns))
        for name, totals in self._totals.items():
            counted = queries.real
            if name == "target_mass" and targets is not None:
                counted = counted & (targets >= 0)
            values = getattr(stats, name)
            counts = counted[:, None] & (values != -torch.inf)
            own = torch.stack([values.where(counts, 0).sum((0, 2)), counts.sum((0, 2))]).double()
            totals[layer.index] = totals.get(layer.index, 0) + own

    def _targets_of(self, queries: Queries) -> Tensor | None:
        if self._targets is None:
            return None
        batch, count = queries.real.shape
        if self._targets.shape[:-1] not in ((), (1,), (batch,)):
            raise ValueError(f"targets has {len(self._targets)} rows, but the batch has {batch}")
        own = self._targets[..., queries.positions].to(queries.real.device)
        return torch.nn.functional.pad(own, (0, count - own.shape[-1]), value=-1).expand(batch, -1)

    def _steps_of(self, index: int) -> list[_Step]:
        if index not in self._steps:
            raise ValueError(f"nothing was recorded of layer {index}")
        return self._steps[index]

    def _require_unpruned_since(self) -> None:
        pairs = zip(self._attached.layers, self._heads, strict=True)
        if any(layer.is_pruned and layer.heads != heads for layer, heads in pairs):
            raise RuntimeError("heads were pruned after this was recorded: read it before pruning")


def _joined(steps: Sequence[_Step], field: str, heads: int | slice) -> Tensor:
    parts: list[Tensor] = [getattr(step.stats, field)[:, heads] for step in steps]
    shape = parts[0].shape[:-1]
    if field == "key_mass":
        total = parts[0].new_zeros(*shape, max(step.keys.stop for step in steps))
        for step, part in zip(steps, parts, strict=True):
            total[..., step.keys] += part
        return total
    missing = -1 if field == "argmax" else torch.nan
    joined = parts[0].new_full((*shape, steps[-1].queries.positions.stop), missing)
    for step, part in zip(steps, parts, strict=True):
        real = step.queries.real if part.ndim == 2 else step.queries.real[:, None]
        joined[..., step.queries.positions] = part.where(real, missing)
    return joined
