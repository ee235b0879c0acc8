"""A model's norms as linear maps, which they are once their scale is held fixed."""

from typing import Any

import torch
from torch import Tensor, nn

_OLMOS_EPSILON = 1e-5  # the one norm that does not store its own


def widened(weight: Tensor) -> Tensor:
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


@torch.no_grad()
def gain(norm: Any) -> Tensor:
    """An RMS norm may store its gain less 1, so it is asked: ones pass through as the gain."""
    if getattr(norm, "weight", None) is None:
        return torch.ones(1)
    if isinstance(norm, nn.LayerNorm):
        return widened(norm.weight.detach())
    return widened(norm(torch.full_like(norm.weight, 1024)))  # beside which its epsilon is nothing


def read_through(norm: nn.Module, weight: Tensor) -> Tensor:
    """`weight` is [..., d_model, outputs]."""
    return centred(norm, gain(norm).to(weight)[:, None] * weight, -2)


def centred(norm: nn.Module, weight: Tensor, dim: int) -> Tensor:
    centres = isinstance(norm, nn.LayerNorm) or type(norm).__name__ == "OlmoLayerNorm"
    return weight - weight.mean(dim, keepdim=True) if centres else weight


def scale_of(norm: Any, x: Tensor) -> Tensor:
    """[..., 1]: what the norm multiplies this input by, before its gain."""
    epsilon = getattr(norm, "eps", getattr(norm, "variance_epsilon", _OLMOS_EPSILON))
    return torch.rsqrt(centred(norm, widened(x), -1).square().mean(-1, keepdim=True) + epsilon)
