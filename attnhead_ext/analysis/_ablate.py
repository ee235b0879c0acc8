"""Replacing what some heads have at one site, while a model runs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext.analysis._inputs import Inputs, arguments_for
from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._names import Names
from attnhead_ext.analysis._positions import Chooser, Positions, tokens_at
from attnhead_ext.analysis._runs import Run, Visit
from attnhead_ext.hooks import Call, Edit, Queries, sites

_MODES = ("zero", "mean", "patch")


class _Stored(NamedTuple):
    values: Tensor  # [chosen, dim] for means, or [batch, tokens] of those
    first: int  # the position of the first token that they are of


class Ablation:
    """Called at each visit of a layer, it says how to replace the chosen heads' values."""

    def __init__(
        self,
        attached: Attached,
        names: Names,
        mode: str,
        source: Inputs | None,
        site: str,
        positions: Positions | None,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode is {mode!r}, and must be one of {', '.join(_MODES)}")
        if mode != "zero" and source is None:
            raise ValueError(f"mode {mode!r} needs a source: the input to take the values from")
        if mode == "zero" and source is not None:
            raise ValueError("mode 'zero' takes no source")
        self._chosen, self._mode = attached.by_layer(names), mode
        self._site, self._chooser = sites.checked_site(site), Chooser(positions)
        self._has_run = [False] * len(attached.sites)
        self._sources: dict[int, list[_Stored]] = {index: [] for index in self._chosen}  # by depth
        self._heads = [layer.heads for layer in attached.layers]
        if source is not None:
            attached.observe(arguments_for(attached.model, source), self._store_source)

    @contextmanager
    def applied_to(self, attached: Attached) -> Iterator[None]:
        if self._heads != [layer.heads for layer in attached.layers]:
            raise RuntimeError("the model's heads have changed since this call of ablate")
        stage = sites.STAGE_OF[self._site]
        with attached.hooked(self, after_run=self._require_as_many_calls, stage=stage):
            yield
        if missed := [index for index in self._chosen if not self._has_run[index]]:
            warnings.warn(
                f"layers {missed} never ran in this block, so ablate did nothing to them",
                stacklevel=3,
            )

    def __call__(self, visit: Visit, out: Tensor) -> Edit | None:
        if visit.number not in self._chosen:
            return None
        self._has_run[visit.number] = True
        tokens = self._chooser.chosen(visit, self._site)
        new = out.new_zeros(()) if self._mode == "zero" else self._replacement(visit, out, tokens)
        return partial(_replaced, self._site, self._chosen[visit.number], tokens, new)

    def _replacement(self, visit: Visit, out: Tensor, tokens: Tensor | None) -> Tensor:
        if visit.depth >= len(self._sources[visit.number]):
            self._require_as_many_calls(visit.run)
        stored = self._sources[visit.number][visit.depth]
        if stored.values.ndim == 2:
            return stored.values
        own = tokens_at(visit, self._site)
        if tokens is None and self._site not in sites.KEY_SITES:
            values = _at_positions(stored, own)
        else:
            values = _at_chosen_positions(stored, own, own.real if tokens is None else tokens)
        return _over_keys_of(visit, values, tokens) if self._site == "pattern" else values

    def _store_source(self, visit: Visit, out: Tensor) -> None:
        if visit.number in self._chosen:
            is_by_token = self._mode == "patch" or self._site == "pattern"
            first = tokens_at(visit, self._site).start if is_by_token else 0
            self._sources[visit.number].append(_Stored(self._values(visit, out), first))

    def _values(self, visit: Visit, out: Tensor) -> Tensor:
        """Of the chosen heads, in the form that is stored."""
        own = sites.read(visit.call, out, self._site, self._chosen[visit.number]).detach()
        own = pad(own, (visit.call.first_key, 0)) if self._site == "pattern" else own
        if self._mode == "patch":
            return own
        real = tokens_at(visit, self._site).real
        if self._site == "pattern":
            if any((x != x[:1]).any() for x in (real, sites.real_keys(visit.call))):
                raise ValueError("a mean of patterns needs sequences with the same padding")
            return own.mean(0, keepdim=True)
        total = own.where(real[..., None, None], 0).sum((0, 1), dtype=torch.float64)
        return (total / real.sum()).to(out.dtype)

    def _require_as_many_calls(self, run: Run) -> None:
        for index, stored in self._sources.items() if self._mode != "zero" else ():
            if run.calls[index] not in (0, len(stored)):
                raise ValueError(
                    f"layer {index} attends {len(stored)} times on the source and otherwise on "
                    "this input, so their calls cannot be paired"
                )


def _replaced(
    site: str, heads: list[int], tokens: Tensor | None, new: Tensor, call: Call, out: Tensor
) -> tuple[Call, Tensor]:
    if tokens is not None:
        new = new.to(out).where(tokens[..., None, None], sites.read(call, out, site, heads))
    return sites.written(call, out, site, heads, new)


def _over_keys_of(visit: Visit, patterns: Tensor, queries: Tensor | None) -> Tensor:
    """From keys by position to those of the call, which must have all that get a weight."""
    first, used = visit.call.first_key, visit.call.used_keys()
    patterns = patterns if queries is None else patterns.where(queries[..., None, None], 0)
    if patterns[..., :first].any() or patterns[..., first + used :].any():
        raise ValueError("the source's patterns have weights on keys that the input has not")
    own = patterns[..., first : first + used]
    return pad(own, (0, visit.call.k.shape[2] - own.shape[3]))


def _at_chosen_positions(stored: _Stored, tokens: Queries, chosen: Tensor) -> Tensor:
    """The source need only have the `chosen`, [batch, tokens]."""
    source, (batch, count) = stored.values, chosen.shape
    positions = torch.arange(count, device=chosen.device) + tokens.first - stored.first
    inside = positions.clamp(0, source.shape[1] - 1)
    if len(source) not in (1, batch) or (chosen & (inside != positions)).any():
        raise _not_covered(stored, batch, int(positions[chosen.any(0)].max()) + 1)
    return source.index_select(1, inside.to(source.device))


def _not_covered(stored: _Stored, batch: int, tokens: int) -> ValueError:
    sequences, own = stored.values.shape[:2]
    return ValueError(
        f"the source has {sequences} sequences of {stored.first + own} tokens, which do not cover "
        f"the input's {batch} of {stored.first + tokens}"
    )


def _at_positions(stored: _Stored, queries: Queries) -> Tensor:
    """The source's values at the queries' positions."""
    source, first = stored.values, queries.first - stored.first
    (batch, count), tokens = queries.real.shape, source.shape[1]
    fewest = count if isinstance(first, Tensor) else first + count
    if len(source) not in (1, batch) or not count <= fewest <= tokens:
        raise _not_covered(stored, batch, fewest)
    if not isinstance(first, Tensor):
        return source[:, first : first + count]
    # A GPU cannot raise for positions outside the source, so they get NaN.
    positions = torch.arange(count, device=first.device) + first
    inside = positions.clamp(0, tokens - 1)
    return source.index_select(1, inside).where((inside == positions)[:, None, None], torch.nan)


def random_names(attached: Attached, count: int, exclude: Names, seed: int) -> list[str]:
    taken = attached.by_layer(exclude)
    names = [
        f"{index}.{head}"
        for index, layer in enumerate(attached.layers)
        for place, head in enumerate(layer.heads)
        if place not in taken.get(index, ())
    ]
    if not 0 <= count <= len(names):
        raise ValueError(f"count is {count}, and must be from 0 to the {len(names)} heads on offer")
    order = torch.randperm(len(names), generator=torch.Generator().manual_seed(seed))
    return [names[index] for index in sorted(order[:count].tolist())]
