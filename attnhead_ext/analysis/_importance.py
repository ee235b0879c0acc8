"""How much the loss leans on each head: the gate gradient of Michel et al. 2019."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from attnhead_ext.analysis._model import Attached, Inputs
from attnhead_ext.analysis._tables import HeadTable, head_table
from attnhead_ext.hf import Layer

Loss = Callable[[Any, dict[str, Any]], Tensor]  # from a model's outputs and inputs, to [batch]

IGNORED = -100  # transformers' label for a token that has none


def importance(
    attached: Attached, batches: Inputs | Iterable[Inputs], loss: Loss | None, normalize: bool
) -> HeadTable:
    totals: dict[int, Tensor] = {}
    examples = 0
    for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
        count, gradients = _gate_gradients(attached, attached.arguments(batch), loss)
        examples += count
        for index, gradient in gradients.items():
            totals[index] = totals.get(index, 0) + gradient.abs().sum(0)
    if not examples:
        raise ValueError("batches has no examples")
    means = {index: total / examples for index, total in totals.items()}
    if not all(x.isfinite().all() for x in means.values()):
        raise ValueError("the loss or its gradient is not finite on these examples")
    if normalize:
        means = {index: torch.nn.functional.normalize(x, dim=0) for index, x in means.items()}
    note = f"The mean of |d loss / d gate| over {examples:,} examples"
    return head_table(
        attached.grid(means), "importance", f"{note}{', of norm 1 in each layer' * normalize}."
    )


def _gate_gradients(
    attached: Attached, inputs: dict[str, Any], loss: Loss | None
) -> tuple[int, dict[int, Tensor]]:
    """The count of examples, and [examples, heads] for each layer. Each has gates of its own."""
    gates: dict[int, Tensor] = {}

    def gated(layer: Layer, _: object, out: Tensor) -> Tensor:
        if layer.index not in gates:
            gates[layer.index] = torch.ones(len(out), out.shape[2], device=out.device)
        return (out * gates[layer.index].requires_grad_()[:, None, :, None]).to(out.dtype)

    model = attached.model
    with torch.enable_grad(), attached.evaluating(), attached.hooked(gated):
        if loss is None:
            sums, counts = example_losses(model, inputs)
            losses = sums / counts.clamp(min=1)
        else:
            losses = loss(model(**inputs), inputs)
        if not gates:
            return len(losses), {}
        examples = len(next(iter(gates.values())))
        if losses.numel() != examples:
            raise ValueError(
                f"loss returned shape {list(losses.shape)}, and must return one number for each of "
                f"the {examples} examples"
            )
        found = torch.autograd.grad(losses.sum(), list(gates.values()), materialize_grads=True)
    return examples, dict(zip(gates, found, strict=True))


def predicts_next_token(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def example_losses(model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each example's summed cross-entropy, and its count of labels."""
    inputs, real = dict(inputs), inputs.get("attention_mask")
    labels = inputs.get("labels") if model.config.is_encoder_decoder else inputs.pop("labels", None)
    if predicts_next_token(model) and (labels is not None or "input_ids" in inputs):
        labels = (inputs["input_ids"] if labels is None else labels).roll(-1, 1)
        labels[:, -1] = IGNORED
        if real is not None and real.ndim == 2:
            labels = labels.where(real.bool() & real.bool().roll(-1, 1), IGNORED)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise ValueError("a batch has no `labels` of integers; give it those, or pass a `loss`")
    logits = getattr(model(**inputs), "logits", None)
    if logits is None:
        raise ValueError(f"a {type(model).__name__} gives no logits, so pass a `loss`")
    labels = labels.long().reshape(len(labels), -1)
    losses = cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
    return losses.view_as(labels).sum(1), (labels != IGNORED).sum(1)
