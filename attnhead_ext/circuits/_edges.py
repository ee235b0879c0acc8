"""What each head sends to each later head's Q, K and V through the residual stream alone.

One run gives the metric's gradient at each receiver. A second has only the direct paths. Along them
that gradient goes back to meet what each sender's change writes.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.capture import INPUT_SITES, Attachment, AttentionCall, Edit, Inputs, is_sharded
from attnhead_ext.circuits import _estimates
from attnhead_ext.circuits._comparison import Comparison, Metric, measuring, with_progress
from attnhead_ext.circuits._proof import require_followed
from attnhead_ext.circuits._stream import StreamTracer, widened
from attnhead_ext.probing import Staged, differentiating, import_pandas

Link = tuple[int, str, int]  # the receivers' layer and site, and the senders' layer


def edges(
    attached: Attachment,
    inputs: Inputs,
    source: Inputs,
    metric: Metric,
    method: str,
    steps: int | None,
) -> Any:
    points = _estimates.points_of(method, steps, _estimates.METHODS)
    pandas, layers = import_pandas(), attached.layers
    if is_sharded(attached.model):
        raise NotImplementedError("edges needs whole weights, and this model's are sharded")
    totals: dict[Link, Tensor] = {}
    with measuring(attached):
        comparison = Comparison(attached, inputs, source, metric, blends=method == "integrated")
        require_followed(attached, comparison.arguments, "edges")
        estimator = _estimates.Estimator(comparison, points)
        for point in with_progress(points, "Integrating"):
            for link, own in _TwoRuns(comparison, estimator).edges_at(point):
                totals[link] = totals.get(link, 0) + own.cpu() / len(points)
    rows = [
        (f"{sending}.{sender}", f"{receiving}.{receiver}", site, effect)
        for (receiving, site, sending), effects in totals.items()
        for receiver, row in zip(layers[receiving].heads, effects.tolist(), strict=True)
        for sender, effect in zip(layers[sending].heads, row, strict=True)
    ]
    table = pandas.DataFrame(rows, columns=["sender", "receiver", "site", "effect"])
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


class _TwoRuns:
    """Lists have an item for each call, in the order in which the model makes them."""

    def __init__(self, comparison: Comparison, estimator: _estimates.Estimator) -> None:
        self._comparison, self._estimator = comparison, estimator
        self._tracer = StreamTracer(comparison.attached, holds_scales=False)
        self._values: list[tuple[int, str, Tensor]] = []  # three for each call, in the latest run
        self._changes: list[Tensor] = []  # of the outputs

    def edges_at(self, point: float) -> Iterator[tuple[Link, Tensor]]:
        """Each [receivers, senders]."""
        comparison, tracer = self._comparison, self._tracer
        with self._estimator.scored_at(point, Staged(self._branch, 0), self._note_change) as score:
            gradients = torch.autograd.grad(
                score, [x for *_, x in self._values], materialize_grads=True
            )
        self._values = []
        blending = comparison.blender.at(point) if point else nullcontext(comparison.arguments)
        with blending as arguments, tracer.tracing(self._note_values):
            arguments.given_to(comparison.attached.model)
        change_of = dict(zip((x for _, x in tracer.heads), self._changes, strict=True))
        with differentiating(comparison.attached.model):
            sent = {
                entry: [
                    (at, _written(entry, out, change_of[out])) for at, out in tracer.heads_in(entry)
                ]
                for entry in tracer.entries.values()
            }
            for (layer, site, values), gradient in zip(self._values, gradients, strict=True):
                for entry, read in _directions(values, gradient, tracer.entries_before(values)):
                    yield from (((layer, site, at), read @ x.to(read).T) for at, x in sent[entry])

    def _note_values(self, call: AttentionCall) -> None:
        self._values += [(call.layer, site, call.activations.read(site)) for site in INPUT_SITES]

    def _branch(self, call: AttentionCall) -> Edit:
        """Gives each head a Q, K and V of its own, which have gradients."""
        values = {site: call.activations.read(site) for site in INPUT_SITES}
        values = {site: x if x.requires_grad else x.requires_grad_() for site, x in values.items()}
        self._values += [(call.layer, site, x) for site, x in values.items()]
        return lambda activations: activations.with_inputs(values)

    def _note_change(self, call: AttentionCall) -> None:
        self._changes.append(self._estimator.change(call))


def _written(entry: Tensor, out: Tensor, change: Tensor) -> Tensor:
    """[heads, the entry's elements]: how each head's change alone moves it."""
    # The derivative of a gradient by its seed runs forwards.
    seed = torch.zeros_like(entry, requires_grad=True)
    (by_head,) = torch.autograd.grad(entry, out, seed, create_graph=True)
    pairs = zip(by_head.unbind(2), change.unbind(2), strict=True)
    return torch.stack([torch.autograd.grad(x, seed, own, True)[0].flatten() for x, own in pairs])


def _directions(
    values: Tensor, gradient: Tensor, entries: list[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each entry, [heads, its elements]: its gradient by way of each head's values."""
    pairs = zip(values.unbind(2), gradient.unbind(2), strict=True) if entries else ()
    by_head = [torch.autograd.grad(x, entries, own, retain_graph=True) for x, own in pairs]
    stacked, memory = gradient, list[int]()
    for entry, own in zip(entries, zip(*by_head, strict=True), strict=True):
        if memory != (memory := [x.data_ptr() for x in own]):  # sums hand on the same gradient
            stacked = widened(torch.stack([x.flatten() for x in own]))
        yield entry, stacked
