"""Joining results of attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnhead_ext import spec


def merge_attention(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the (out, lse) of attention over all the parts' keys together.

    Args:
        outs: each part's output, [..., value dim]. A tensor holds the parts in its first dimension.
        lses: each part's lse, shaped as its output without the last dimension.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    spec.require_same_size("parts", "lses", len(lses), "outs", len(outs))
    for name, parts, shape in (("outs", outs, outs[0].shape), ("lses", lses, outs[0].shape[:-1])):
        for index, part in enumerate(parts):
            spec.require_same_device((f"{name}[{index}]", part), ("outs[0]", outs[0]))
            if part.shape != shape or outs[0].dim() == 0:
                raise ValueError(
                    f"{name}[{index}] has shape {list(part.shape)}, which does not go with "
                    f"outs[0]'s {list(outs[0].shape)}"
                )

    logits = torch.stack(lses)
    logits = logits.to(torch.promote_types(logits.dtype, spec.arithmetic_dtype(outs[0].dtype)))
    # Where no part saw a key, the weights are zero and the lse is -inf, with no NaN in a gradient.
    largest = logits.detach().amax(dim=0)
    blind = largest == -math.inf
    weights = (logits - largest.masked_fill(blind, 0)).exp()
    total = weights.sum(dim=0).masked_fill(blind, 1)
    first, *others = map(torch.mul, outs, (weights / total).unsqueeze(-1).unbind())
    return sum(others, first).to(outs[0].dtype), largest + total.log()


def _parts(name: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if not (parts.dim() > 0 if isinstance(parts, Tensor) else isinstance(parts, Sequence)):
        raise TypeError(f"{name} is a single {type(parts).__name__}, and must hold the parts")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty, and must have at least one part")
    for index, part in enumerate(parts):
        spec.require_tensor(f"{name}[{index}]", part)
        spec.require_float(f"{name}[{index}]", part)
    return list(parts)
