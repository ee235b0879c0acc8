"""The kernels of the three stages. No others can take their place, so they are in no table."""

from torch import Tensor

from attnhead_ext.kernels import _families, _masks
from attnhead_ext.kernels._backend import Backend


def new_product(left: Tensor, right: Tensor, heads: int) -> Tensor:
    return left.new_empty((*left.shape[:-3], heads, left.shape[-2], right.shape[-1]))


def product(backend: Backend, left: Tensor, right: Tensor, heads: int, scale: float) -> Tensor:
    out = new_product(left, right, heads)
    if 0 in (left.numel(), right.numel(), heads):
        return out.zero_()
    backend.require_family(_families.STAGES)
    backend.kernels.product(left, right, out, scale)
    return out


def softmax(backend: Backend, scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    backend.require_family(_families.STAGES)
    pattern = scores.new_empty(scores.shape)
    mask = None if mask is None else _masks.readable(mask, scores)
    backend.kernels.softmax(scores, mask, pattern, causal)
    return pattern


def softmax_backward(backend: Backend, pattern: Tensor, grad: Tensor) -> Tensor:
    backend.require_family(_families.STAGES)
    grad_scores = pattern.new_empty(pattern.shape)
    backend.kernels.softmax_backward(pattern, grad, grad_scores)
    return grad_scores
