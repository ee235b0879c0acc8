"""Recording statistics, patterns and activations while a model runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.capture import (
    INPUT_SITES,
    KEY_SITES,
    Attachment,
    AttentionCall,
    Caller,
    Names,
    TokenSpan,
    by_layer,
    checked_site,
    locate,
    require_no_doubt,
)
from attnhead_ext.compat import stored
from attnhead_ext.probing._measure import measure
from attnhead_ext.probing._positions import Positions
from attnhead_ext.probing._spans import SpanMeter
from attnhead_ext.probing._tables import Scores, grid_of
from attnhead_ext.probing._track import Step, Track
from attnhead_ext.spec import (
    KEY_STATISTICS,
    HeadStats,
    checked_integers,
    stats_by_name,
    stats_from,
    wanted_statistics,
)

_SUMMARISED = ("entropy", "max_logit", "target_mass")
_RECORDED_SITES = (*INPUT_SITES, "out")
_MASS = "mass"  # kept as one more site, whose dim is the spans


@stored
class Totals(NamedTuple):
    """Of one statistic, each [heads]."""

    total: Tensor
    queries: Tensor
    largest: Tensor

    def merged(self, other: "Totals | None") -> "Totals":
        if other is None:
            return self
        largest = self.largest.maximum(other.largest)
        return Totals(self.total + other.total, self.queries + other.queries, largest)


class Recording:
    """Per-token results are of the latest batch, with any steps of generation joined.

    Tokens are numbered by their position. Padding has NaN, an argmax of -1 and no weights.
    """

    _doubt: Tensor | bool = False  # about the padding of any call
    _has_drafts = False  # in the latest batch
    _spans: Sequence[str] = ()
    _misfits: Mapping[int, Mapping[str, str]] = {}  # by layer and span: why it has no mass

    def __init__(
        self,
        attached: Attachment,
        patterns: Names,
        stats: Iterable[str] | None,
        targets: Tensor | None,
        activations: Names = (),
        spans: Mapping[str, Positions] | None = None,
    ) -> None:
        self._meter = None if spans is None or spans == {} else SpanMeter(spans)
        self._spans = [*(spans or ())]
        if targets is not None:
            targets = checked_integers("targets", targets, targets).long()
            targets = targets.to(attached.interface.device)
            if targets.ndim not in (1, 2):
                raise ValueError(
                    f"targets has shape {list(targets.shape)}, "
                    "and must be [tokens] or [batch, tokens]"
                )
        self._layers = [layer.names_only() for layer in attached.layers]
        self._patterns = by_layer(self._layers, patterns)
        self._targets, self._wanted = targets, wanted_statistics(stats, targets is not None)
        self._tracks: dict[tuple[int, int], Track] = {}  # by layer and depth
        self._activations = by_layer(self._layers, activations)
        # K and V of cross-attention, which are not at the queries' positions.
        self._across: dict[tuple[int, int], dict[str, Tensor]] = {}
        self._depths: dict[int, int] = {}  # how many each layer had in its latest run
        self._summarised = [name for name in _SUMMARISED if name in self._wanted] + self._spans
        # By statistic and layer. Each thread has its own, so that none loses another's.
        self._totals: dict[tuple[str, int, Caller], Totals] = {}

    def summary(self, reduce: str = "mean") -> Scores:
        """Each head's statistics and spans' masses: the "mean" or "max" of all queries."""
        if reduce not in ("mean", "max"):
            raise ValueError(f"reduce is {reduce!r}, and must be 'mean' or 'max'")
        require_no_doubt(self._doubt)
        if not self._tracks:
            raise ValueError("nothing was recorded: run the model inside the with block")
        merged: dict[str, dict[int, Totals]] = {name: {} for name in self._summarised}
        for (name, index, _), totals in list(self._totals.items()):
            merged[name][index] = totals.merged(merged[name].get(index))
        for name in (x for x in self._spans if not merged[x]):
            for misfits in self._misfits.values():
                if name in misfits:
                    raise ValueError(misfits[name])
        grids = {}
        for name, layers in merged.items():
            counted = {index: x for index, x in layers.items() if x.queries.any()}
            grids[name] = grid_of(
                self._layers,
                {
                    i: x.largest if reduce == "max" else x.total / x.queries
                    for i, x in counted.items()
                },
            )
        what = "Maxima" if reduce == "max" else "Means"
        return Scores(grids, {"description": f"{what} over the recorded queries, without padding."})

    def stats(self, name: str | int, *, call: int = -1) -> HeadStats:
        """Each [batch, tokens] for a head, or [batch, heads, tokens] for a layer's number.

        `call` chooses among the depths of a layer that attends several times in one run.
        """
        index, place = (name, slice(None)) if isinstance(name, int) else locate(self._layers, name)
        track = self._track(index, call)
        return stats_from({field: track.joined(field, place) for field in self._wanted})

    def pattern(self, name: str, *, call: int = -1) -> Tensor:
        """[batch, queries, keys]"""
        index, place = locate(self._layers, name)
        if place not in self._patterns.get(index, ()):
            raise ValueError(f"the pattern of {name} was not recorded: list it in `patterns`")
        return self._track(index, call).pattern(self._patterns[index].index(place))

    def activation(self, name: str, site: str = "out", *, call: int = -1) -> Tensor:
        """[batch, tokens, dim]: a head's "q", "k", "v" or "out", as the kernel meets it."""
        index, place = locate(self._layers, name)
        checked_site(site, _RECORDED_SITES)
        if place not in self._activations.get(index, ()):
            raise ValueError(f"{name} was not recorded: list it in `activations`")
        track, place = self._track(index, call), self._activations[index].index(place)
        across = self._across.get((index, call % self._depths[index]), {})
        return across[site][:, :, place] if site in across else track.activation(site, place)

    def mass(self, name: str, span: str, *, call: int = -1) -> Tensor:
        """[batch, tokens]: the sum of each query's weights over the keys of that span."""
        index, place = locate(self._layers, name)
        if span not in self._spans:
            raise ValueError(f"there is no span {span!r}: `spans` had {[*self._spans]}")
        track = self._track(index, call)
        if span in self._misfits[index]:
            raise ValueError(f"in layer {index}, {self._misfits[index][span]}")
        return track.activation(_MASS, place)[..., self._spans.index(span)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_meter"}

    def __repr__(self) -> str:
        return repr(self.summary()) if self._tracks else "A recording with nothing in it yet"

    @torch.no_grad()
    def _hook(self, call: AttentionCall) -> None:
        index, layout, own = call.layer, call.layout, call.layout.queries()
        queries, self._doubt = TokenSpan(own.start, own.real), self._doubt | own.doubt
        targets, used = self._targets_of(queries), layout.used_keys()
        found = stats_by_name(measure(call, self._wanted, targets)) if self._wanted else {}
        for name in KEY_STATISTICS:
            if (per_key := found.get(name)) is not None and used < per_key.shape[-1]:
                found[name] = per_key[..., :used].clone()
        patterns = None
        if index in self._patterns:
            patterns = call.activations.patterns_of(self._patterns[index])
            patterns = patterns[..., :used].masked_fill_(~queries.real[:, None, :, None], 0)

        stats = stats_from(found)
        activations = self._read(call) if index in self._activations else {}
        if self._meter is not None:
            activations[_MASS], misfits = self._meter(call)
            self._misfits = {**self._misfits, index: misfits}
            masses = zip(self._spans, activations[_MASS].permute(3, 0, 2, 1), strict=True)
            found |= {span: x for span, x in masses if span not in misfits}
        keys = slice(layout.first_key, layout.first_key + used)
        step = Step(queries, keys, stats, patterns, activations, layout.added_keys)
        track = self._tracks.setdefault((index, call.depth), Track())
        track.add(step)
        if layout.batch > 1 and layout.is_self_attention and not layout.is_packed:
            track.follow_rows(call.activations.problem().k, layout.first_key, queries)
        self._depths[index] = call.depth + 1
        self._layers[index].kind = self._layers[index].kind or layout.kind
        if queries.start == 0 or not self._has_drafts:
            generation = call.run.generation()
            self._has_drafts = generation is not None and generation.has_drafts
        for name in self._summarised if queries.real.numel() else ():
            counted = queries.real
            if name == "target_mass" and targets is not None:
                counted = counted & (targets >= 0)
            if (values := found.get(name)) is None:
                continue
            counts, key = counted[:, None] & (values != -torch.inf), (name, index, call.run.caller)
            self._totals[key] = Totals(
                values.where(counts, 0).sum((0, 2)).double(),
                counts.sum((0, 2)),
                values.where(counts, -torch.inf).amax((0, 2)),
            ).merged(self._totals.get(key))

    def _read(self, call: AttentionCall) -> dict[str, Tensor]:
        heads, layout = self._activations[call.layer], call.layout
        found = {site: call.activations.read(site, heads) for site in _RECORDED_SITES}
        if layout.is_self_attention:
            own = (1, layout.queries().start - layout.first_key, layout.query_count)
            return found | {x: found[x].narrow(*own).clone() for x in KEY_SITES}
        self._across[call.layer, call.depth] = {x: found.pop(x) for x in KEY_SITES}
        return found

    def _targets_of(self, queries: TokenSpan) -> Tensor | None:
        if self._targets is None:
            return None
        batch, count = queries.real.shape
        if self._targets.shape[:-1] not in ((), (1,), (batch,)):
            raise ValueError(f"targets has {len(self._targets)} rows, but the batch has {batch}")
        own = self._targets[..., queries.positions].to(queries.real.device)
        return torch.nn.functional.pad(own, (0, count - own.shape[-1]), value=-1).expand(batch, -1)

    def _track(self, index: int, call: int) -> Track:
        if index not in self._depths:
            raise ValueError(f"nothing was recorded of layer {index}")
        depths = self._depths[index]
        if not isinstance(call, int) or not -depths <= call < depths:
            raise ValueError(
                f"call is {call!r}, and must be from 0 to {depths - 1} in layer {index}"
            )
        require_no_doubt(self._doubt)
        if self._has_drafts or any(track.has_reordered_rows for track in self._tracks.values()):
            raise NotImplementedError(
                "generation tried tokens that it did not keep, as in beam search or with drafts, "
                "so a row would mix several sequences. Record one run on the finished sequences, "
                "or read summary()"
            )
        return self._tracks[index, call % depths]
