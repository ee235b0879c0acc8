"""How a metric changes when each head in turn takes its values from a source."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.capture import Attachment, AttentionCall, Inputs, Names, by_layer, checked_site
from attnhead_ext.circuits import _estimates
from attnhead_ext.circuits._comparison import Comparison, Metric, measuring, with_progress
from attnhead_ext.circuits._shortcuts import Rerunner
from attnhead_ext.circuits._snapshot import Snapshot
from attnhead_ext.probing import HeadTable, Intervention, Positions, Staged, grid_of, head_table

Into = tuple[Names, str] | Literal["logits"]
_NOTES = {"exact": "", "gradient": ", to first order", "integrated": ", by integrated gradients"}


class _Receivers(NamedTuple):
    site: str
    heads: dict[int, Tensor]  # bool [1, heads], by layer
    title: str


def effects(
    attached: Attachment,
    inputs: Inputs,
    source: Inputs,
    metric: Metric,
    site: str,
    positions: Positions | None,
    method: str,
    into: Into | None,
    steps: int | None,
) -> HeadTable:
    points = _estimates.points_of(method, steps, ("exact", *_estimates.METHODS))
    if into is not None and method != "exact":
        raise ValueError("into goes with method 'exact'. For estimates of paths, use edges")
    receivers = _receivers(attached, into)
    with measuring(attached):
        blends = method == "integrated"
        comparison = Comparison(attached, inputs, source, metric, site, positions, blends)
        if method == "exact":
            found = _Sweep(comparison, into is not None, receivers).effects()
        else:
            found = _estimates.estimated_effects(comparison, points)
    title = f"effect of {site}"
    if into is not None:
        title += f" into {'the logits' if receivers is None else receivers.title}"
    note = f"The metric's mean change when a head's {site} is that on the source{_NOTES[method]}."
    return head_table(grid_of(attached.layers, found), title, note)


def _receivers(attached: Attachment, into: Into | None) -> _Receivers | None:
    if into is None or into == "logits":
        return None
    if not isinstance(into, tuple | list) or len(into) != 2:
        raise ValueError(f"into is {into!r}, and must be 'logits' or (names, site)")
    site, places = checked_site(into[1]), by_layer(attached.layers, into[0])
    if not places:
        raise ValueError("into names no head")
    heads = {x: _marked(attached, x, own).any(0, True) for x, own in places.items()}
    names = (f"{x}.{attached.layers[x].heads[place]}" for x, own in places.items() for place in own)
    return _Receivers(site, heads, f"{site} of {', '.join(names)}")


def _marked(attached: Attachment, layer: int, places: Sequence[int]) -> Tensor:
    """bool [places, heads]"""
    return torch.eye(len(attached.layers[layer].heads), dtype=torch.bool)[list(places)]


class _HasAllReceivers(Exception):
    """Ends a run whose later layers are of no use."""


class _Sweep:
    def __init__(self, comparison: Comparison, holds: bool, receivers: _Receivers | None) -> None:
        """With `holds`, every head but the sender keeps the output that it has on the inputs."""
        self._comparison, self._receivers = comparison, receivers
        self._source, self._held = comparison.source, Snapshot("out") if holds else None
        self._rerunner, self._changed = Rerunner(comparison), list[Tensor]()
        self._outputs_of_patterns = Snapshot("pattern")
        self._rerunner.first_run(self._note_inputs)
        if self._rerunner.knows_the_model:
            changed = torch.stack([x.cpu() for x in self._changed]).any(0)
            batch, tokens = changed.shape
            self._rerunner.shorten(batch, tokens, int((changed.any(0).cumsum(0) == 0).sum()))
            if self._source.site == "pattern":
                self._source = self._outputs_of_patterns
        self._usual = comparison.score(self._rerunner.outputs)

    def effects(self) -> dict[int, Tensor]:
        attached, groups = self._comparison.attached, []
        layers = sorted({layer for layer, _ in self._source.values})
        for layer in layers:
            marks = _marked(attached, layer, range(len(attached.layers[layer].heads)))
            groups += [(layer, x) for x in marks.split(self._rerunner.most_copies)]
        found: dict[int, list[Tensor]] = {layer: [] for layer in layers}
        for layer, senders in with_progress(groups, "Patching"):
            found[layer] += self._scores(layer, senders)
        return {layer: torch.stack(x) - self._usual for layer, x in found.items()}

    def _note_inputs(self, call: AttentionCall) -> None:
        if self._held is not None:
            self._held.note(call)
        if self._rerunner.knows_the_model:
            new, tokens = self._source.at(call), self._comparison.tokens(call)
            own = call.activations.read(self._source.written_site)
            differs = (new != own).flatten(2).any(2)
            self._changed.append(differs if tokens is None else differs & tokens)
            if self._source.site == "pattern":  # its V is out of any patch's reach
                self._outputs_of_patterns.values[call.layer, call.depth] = new

    def _scores(self, layer: int, senders: Tensor) -> list[Tensor]:
        """`senders` is bool [copies, heads]."""
        hooks = [self._source.patching({layer: senders}, self._comparison.tokens)]
        if self._receivers is not None:
            if self._rerunner.knows_the_model and layer > max(self._receivers.heads):
                return [self._usual] * len(senders)
            layer, hooks = self._through_receivers(layer, senders, hooks[0], self._receivers)
        elif self._held is not None:
            hooks.append(self._holding(layer, senders))
        return [*map(self._comparison.score, self._rerunner.run(layer, len(senders), *hooks))]

    def _holding(self, layer: int, senders: Tensor) -> Intervention:
        assert self._held is not None
        layers = enumerate(self._comparison.attached.layers)
        others = {x: senders.new_ones(len(senders), len(own.heads)) for x, own in layers}
        return self._held.patching(others | {layer: ~senders})

    def _through_receivers(
        self, layer: int, senders: Tensor, sending: Intervention, receivers: _Receivers
    ) -> tuple[int, list[Intervention]]:
        """Makes the first of two runs. Returns the second's first layer, and its hooks."""
        noted, is_in_order = Snapshot(receivers.site), self._rerunner.knows_the_model
        heads = {x: own for x, own in receivers.heads.items() if x >= layer or not is_in_order}

        def note(call: AttentionCall) -> None:
            if call.layer in heads:
                noted.note(call)
            if is_in_order and call.layer == max(heads):
                raise _HasAllReceivers

        with suppress(_HasAllReceivers):
            holding = self._holding(layer, senders)
            self._rerunner.run(layer, len(senders), sending, Staged(note, holding.stage), holding)
        hooks = [noted.patching({x: own.expand(len(senders), -1) for x, own in heads.items()})]
        if receivers.site == self._source.site == "pattern" and layer in heads:
            # A sender that also receives: its patch went into its output, which is not noted.
            hooks.append(
                self._source.patching({layer: senders & heads[layer]}, self._comparison.tokens)
            )
        return min(heads), hooks
