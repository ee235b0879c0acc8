"""What each head sends to each later head's Q, K and V through the residual stream alone."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture import (
    INPUT_SITES,
    Attachment,
    AttentionCall,
    Edit,
    Inputs,
    ModelBlock,
    blocks_of_one_stream,
    in_this_thread,
    names_of,
)
from attnhead_ext.circuits import _estimates
from attnhead_ext.circuits._comparison import Comparison, Metric, measuring, with_progress
from attnhead_ext.circuits._norms import widened
from attnhead_ext.probing import Staged, import_pandas


def edges(
    attached: Attachment,
    inputs: Inputs,
    source: Inputs,
    metric: Metric,
    method: str,
    steps: int | None,
) -> Any:
    points = _estimates.points_of(method, steps, _estimates.METHODS)
    pandas, blocks = import_pandas(), blocks_of_one_stream(attached, "edges")
    totals: dict[int, Tensor] = {}
    with measuring(attached):
        comparison = Comparison(attached, inputs, source, metric, blends=method == "integrated")
        estimator = _estimates.Estimator(comparison, points)
        for point in with_progress(points, "Integrating"):
            for layer, own in _DifferentiatedRun(blocks, estimator).edges_at(point).items():
                totals[layer] = totals.get(layer, 0) + own / len(points)
    senders = names_of(attached.layers)  # each layer's come after those of the layers before
    rows = [
        (sender, f"{layer}.{head}", site, effect)
        for layer, of_layer in totals.items()
        for site, of_site in zip(INPUT_SITES, of_layer.tolist(), strict=True)
        for head, of_head in zip(blocks[layer].layer.heads, of_site, strict=True)
        for sender, effect in zip(senders, of_head, strict=False)
    ]
    table = pandas.DataFrame(rows, columns=["sender", "receiver", "site", "effect"])
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


class _DifferentiatedRun:
    def __init__(self, blocks: list[ModelBlock], estimator: _estimates.Estimator) -> None:
        self._blocks, self._estimator = blocks, estimator
        self._inputs: dict[nn.Module, Tensor] = {}  # of the blocks, and of some norms
        self._values: dict[int, list[Tensor]] = {}  # each layer's Q, K and V, for each head
        self._changes: dict[int, Tensor] = {}  # of each layer's outputs

    def edges_at(self, point: float) -> dict[int, Tensor]:
        """[sites, heads, earlier heads] for each layer that has both."""
        note_input = in_this_thread(self._note_input)
        with ExitStack() as stack:
            for block in self._blocks:
                for module in filter(None, (block.module, block.out_norm, *block.stream_norms)):
                    stack.enter_context(module.register_forward_pre_hook(note_input))
            hooks = Staged(self._note_values, 0), self._note_change
            score = stack.enter_context(self._estimator.scored_at(point, *hooks))
            values = [x for own in self._values.values() for x in own]
            found = torch.autograd.grad(score, values, retain_graph=True, materialize_grads=True)
            return self._along_the_stream(dict(zip(values, found, strict=True)))

    def _along_the_stream(self, gradients: dict[Tensor, Tensor]) -> dict[int, Tensor]:
        found, sent = {}, list[Tensor]()  # by earlier layer, [heads, batch, tokens, d_model]
        for layer, block in enumerate(self._blocks):
            if layer in self._values and sent:
                read = self._directions_read(layer, gradients)
                found[layer] = torch.cat([read @ x.flatten(1).to(read).T for x in sent], 2).cpu()
            with torch.no_grad():
                if layer in self._changes:
                    change, weights = self._changes.pop(layer), block.out_weights()
                    own = torch.einsum("bthe,hed->hbtd", change.to(weights), weights)
                    sent.append(
                        own if block.out_norm is None else self._through(block.out_norm, own)
                    )
                for norm in block.stream_norms:
                    sent = [self._through(norm, x) for x in sent]
        return found

    def _directions_read(self, layer: int, gradients: dict[Tensor, Tensor]) -> Tensor:
        """[sites, heads, batch * tokens * d_model]: the gradient of the stream by way of each."""
        stream = self._inputs[self._blocks[layer].module]
        each = [
            torch.autograd.grad(own, stream, gradient, retain_graph=True)[0]
            for values in self._values[layer]
            for own, gradient in zip(values.unbind(2), gradients[values].unbind(2), strict=True)
        ]
        return widened(torch.stack(each)).view(len(INPUT_SITES), -1, stream.numel())

    def _through(self, norm: nn.Module, changes: Tensor) -> Tensor:
        at = self._inputs[norm].detach()
        each = torch.vmap(lambda x: torch.func.jvp(norm.forward, (at,), (x,))[1])
        through: Tensor = each(changes.to(at))
        return through

    def _note_input(self, module: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        own = given[0] if given[0].requires_grad else given[0].detach().requires_grad_()
        self._inputs[module] = own
        return (own, *given[1:])

    def _note_values(self, call: AttentionCall) -> Edit:
        values = {site: call.activations.read(site) for site in INPUT_SITES}
        self._values[call.layer] = [*values.values()]
        return lambda activations: activations.with_inputs(values)

    def _note_change(self, call: AttentionCall) -> None:
        self._changes[call.layer] = self._estimator.change(call)
