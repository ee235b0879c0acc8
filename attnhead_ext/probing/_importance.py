"""How much the loss leans on each head: the gate gradient of Michel et al. 2019."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture import (
    Arguments,
    Attachment,
    AttentionCall,
    DataParallelRanks,
    Inputs,
    TokenLayout,
    interface_of,
)
from attnhead_ext.probing._gates import Gate, gradients, new_gate
from attnhead_ext.probing._losses import TokenLosses, token_losses
from attnhead_ext.probing._session import Change, Intervention, hidden_runs
from attnhead_ext.probing._tables import HeadTable, grid_of, head_table

Loss = Callable[[Any, Any], Tensor]  # from a model's outputs and inputs, to [examples]


def importance(
    attached: Attachment, batches: Inputs | Iterable[Inputs], loss: Loss | None, normalize: bool
) -> HeadTable:
    totals: dict[int, Tensor] = {}
    examples, ranks = 0, DataParallelRanks(attached.model)
    for batch, is_own in ranks.in_step(
        [batches] if isinstance(batches, Tensor | Mapping) else batches
    ):
        count, by_layer = _gate_gradients(attached, batch, loss)
        examples += count * is_own
        for index, gradient in by_layer.items() if is_own else ():
            totals[index] = totals.get(index, 0) + gradient.abs().sum(0).cpu()
    shares, totals = ranks.from_all((examples, totals)), {}
    examples = sum(count for count, _ in shares)
    for index, total in (x for _, own in shares for x in own.items()):
        totals[index] = totals.get(index, 0) + total
    if not examples:
        raise ValueError("batches has no examples")
    means = {index: total / examples for index, total in totals.items()}
    if not all(x.isfinite().all() for x in means.values()):
        raise ValueError("the loss or its gradient is not finite on these examples")
    if normalize:
        means = {index: torch.nn.functional.normalize(x, dim=0) for index, x in means.items()}
    note = f"The mean of |d loss / d gate| over {examples:,} examples"
    return head_table(
        grid_of(attached.layers, means),
        "importance",
        f"{note}{', of norm 1 in each layer' * normalize}.",
    )


class _Gates:
    """Every token gets a gate of its own, since a row may pack several examples."""

    def __init__(self) -> None:
        self.all: list[Gate] = []  # each [rows, queries, heads]
        self.last: TokenLayout | None = (
            None  # a tower for pictures comes first, with rows of its own
        )
        self.padding: Tensor | bool | None = None  # as the user states it for the last layer

    @cached_property
    def packing(self) -> Tensor | None:
        """[rows, queries]: the example that each token is of."""
        return None if self.last is None else self.last.examples()

    def gated(self, call: AttentionCall, _: object) -> Change:
        if call.layout.is_self_attention:
            self.last = call.layout
            self.padding = call.run.stated_padding(call.layout.kind)
        out = call.activations.out
        self.all.append(gate := new_gate(call.layer, out, out.shape[:3], 1))
        return lambda values: values * gate.leaf[..., None]


def _gate_gradients(
    attached: Attachment, batch: Inputs, loss: Loss | None
) -> tuple[int, dict[int, Tensor]]:
    """The count of examples, and [examples, heads] for each layer."""
    model, interface, gates = attached.model, attached.interface, _Gates()
    arguments, gating = interface.packable(batch), Intervention(None, "out", gates.gated)
    with torch.inference_mode(False), torch.enable_grad(), hidden_runs(attached, gating):
        if loss is None:
            is_causal = attached.kinds == {"decoder"}
            tokens_first = attached.token_use is not None and attached.token_use.dim == 0
            per_token = token_losses(interface, arguments, is_causal, tokens_first)
            losses = _mean_of_each_example(_without(gates.padding, per_token), gates.packing)
        else:
            losses = loss(arguments.given_to(model), interface.on_device(batch))
        if not gates.all:
            return len(losses), {}
        examples = _count_examples(losses, gates, arguments)
        parts = _by_example(model, losses.flatten(), gates, examples, arguments)
    found: dict[int, Tensor] = {}
    for gate, part in zip(gates.all, parts, strict=True):  # a layer's depths share its gates
        found[gate.layer] = found.get(gate.layer, 0) + part
    return examples, found


def _without(padding: Tensor | bool | None, per_token: TokenLosses) -> TokenLosses:
    values, counted, are_of_next_token = per_token
    if not isinstance(padding, Tensor) or padding.shape != values.shape:
        return per_token
    left_out = padding | padding.roll(-1, 1) if are_of_next_token else padding
    counted = counted & ~left_out.to(counted.device)
    return TokenLosses(values.where(counted, 0), counted, are_of_next_token)


def _mean_of_each_example(per_token: TokenLosses, packing: Tensor | None) -> Tensor:
    values, counted, are_of_next_token = per_token
    if packing is None:
        return values.sum(1) / counted.sum(1).clamp(min=1)
    if packing.shape != values.shape:
        raise ValueError("packed examples need a label for each token, or a `loss`")
    packing = packing.to(values.device)
    if are_of_next_token:
        counted = counted & (packing == packing.roll(-1, 1))
    counts = _sums(counted.to(values), packing)
    return _sums(values.where(counted, 0), packing) / counts.clamp(min=1)


def _sums(per_token: Tensor, packing: Tensor) -> Tensor:
    """From [rows, queries, ...] to [examples, ...]."""
    sums = per_token.new_zeros(int(packing.max()) + 1, *per_token.shape[2:])
    return sums.index_add(0, packing.flatten().to(sums.device), per_token.flatten(0, 1))


def _count_examples(losses: Tensor, gates: _Gates, arguments: Arguments) -> int:
    rows = len(gates.all[-1].leaf)
    examples = rows if gates.packing is None else int(gates.packing.max()) + 1
    if losses.numel() in (examples, rows):
        return examples
    examples = arguments.examples(rows) if gates.packing is None else examples
    if losses.numel() != examples:
        raise ValueError(
            f"loss returned shape {list(losses.shape)}, and must return one number for each of "
            f"the {examples} examples"
        )
    return examples


def _by_example(
    model: nn.Module, losses: Tensor, gates: _Gates, examples: int, arguments: Arguments
) -> list[Tensor]:
    """[examples, heads] for each gate. That takes one backward pass if rows show the examples."""
    shapes, packing = {gate.leaf.shape[:2] for gate in gates.all}, gates.packing
    if packing is not None and shapes == {packing.shape}:
        return [_sums(x, packing) for x in gradients(model, losses.sum(), gates.all, False)]
    # Texts may have any number of pictures each, so there equal counts prove nothing.
    are_rows = not interface_of(model).has_pictures_in_text(arguments)
    if packing is None and (examples == 1 or (are_rows and all(x == examples for x, _ in shapes))):
        found = gradients(model, losses.sum(), gates.all, False)
        return [x.reshape(examples, -1, x.shape[2]).sum(1) for x in found]
    if len(losses) != examples:
        raise ValueError(f"loss must return one number for each of the {examples} examples")
    each = [[x.sum((0, 1)) for x in gradients(model, loss, gates.all, True)] for loss in losses]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]
