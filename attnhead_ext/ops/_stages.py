"""The three stages of a head, each with its own forward and backward kernels."""

from typing import Any, cast

from torch import Tensor

from attnhead_ext.ops import _arguments, _masks
from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._library import BackwardKernel, Kernel, define_operator


def qk_scores(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """Returns `q @ k.mT * scale`, of shape [..., heads, queries, keys].

    q is [..., heads, queries, dim], and k is [..., kv heads, keys, dim], where the KV heads divide
    the heads. `scale` defaults to 1 / sqrt(dim).
    """
    queries, keys = _arguments.prepare_inputs(("q", q), ("k", k))
    _arguments.require_grouped_heads(("k", keys), ("q", queries))
    _arguments.require_same_size("dims", "k", keys.shape[-1], "q", queries.shape[-1])
    scale = _arguments.resolve_scale(scale, queries.shape[-1])
    scores = _Product.call(queries, keys.mT, queries.shape[-3], scale)
    return _arguments.shaped_like_inputs(scores, q, k)


def masked_softmax(scores: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """Returns the pattern: a softmax over the keys that each query sees, or zeros if it sees none.

    scores is [..., heads, queries, keys]. A boolean mask means True = attend, and a float mask is
    added. With `causal`, query i sees the keys up to i + keys - queries.
    """
    _arguments.check_input("scores", scores)
    per_head = _arguments.with_heads(scores)
    _arguments.require_flag("causal", causal)
    mask = _masks.checked("mask", mask, ("scores", per_head), scores.shape[-1])
    pattern = _Softmax.call(per_head, mask, causal)
    return _arguments.shaped_like_inputs(pattern, scores)


def aggregate_values(pattern: Tensor, v: Tensor) -> Tensor:
    """Returns `pattern @ v`, of shape [..., heads, queries, value dim].

    pattern is [..., heads, queries, keys], and v is [..., kv heads, keys, value dim].
    """
    weights, values = _arguments.prepare_inputs(("pattern", pattern), ("v", v))
    _arguments.require_grouped_heads(("v", values), ("pattern", weights))
    _arguments.require_same_size("keys", "v", values.shape[-2], "pattern", weights.shape[-1])
    out = _Product.call(weights, values, weights.shape[-3], 1.0)
    return _arguments.shaped_like_inputs(out, pattern, v)


def _allocate_product(left: Tensor, right: Tensor, heads: int, scale: float) -> Tensor:
    return left.new_empty((*left.shape[:-3], heads, left.shape[-2], right.shape[-1]))


def _run_product(backend: Backend, left: Tensor, right: Tensor, heads: int, scale: float) -> Tensor:
    out = _allocate_product(left, right, heads, scale)
    if 0 in (left.numel(), right.numel(), heads):
        return out.zero_()
    backend.kernels.product(backend.capsules(left, right, out), scale)
    return out


def _allocate_like(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


def _run_softmax(backend: Backend, scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    pattern = _allocate_like(scores)
    mask = None if mask is None else _masks.readable(mask, scores.dtype)
    backend.kernels.softmax(backend.capsules(scores, mask, pattern), causal)
    return pattern


def _run_softmax_backward(backend: Backend, pattern: Tensor, grad: Tensor) -> Tensor:
    grad_scores = _allocate_like(pattern)
    backend.kernels.softmax_backward(backend.capsules(pattern, grad, grad_scores))
    return grad_scores


_product = define_operator(
    "_product(Tensor left, Tensor right, SymInt heads, float scale) -> Tensor",
    _run_product,
    _allocate_product,
)
_softmax = define_operator(
    "_softmax(Tensor scores, Tensor? mask, bool causal) -> Tensor", _run_softmax, _allocate_like
)
_softmax_backward = define_operator(
    "_softmax_backward(Tensor pattern, Tensor grad) -> Tensor",
    _run_softmax_backward,
    _allocate_like,
)


class _Product(Kernel):
    """(left, right, heads, scale): scale * left @ right, with `heads` heads.

    An operand with fewer heads is shared by a group, and a result with fewer is the group's sum.
    Each gradient is again such a product.
    """

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return cast(Tensor, _product(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        left, right, _, ctx.scale = inputs
        ctx.save_for_backward(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        grad_left = grad_right = None
        if ctx.needs_input_grad[0]:
            grad_left = _Product.call(grad, right.mT, left.shape[-3], ctx.scale)
        if ctx.needs_input_grad[1] and right.stride(-2) == 1:
            # As for K^T. A gradient laid out like its tensor needs no copy to be accumulated.
            grad_right = _Product.call(grad.mT, left, right.shape[-3], ctx.scale).mT
        elif ctx.needs_input_grad[1]:
            grad_right = _Product.call(left.mT, grad, right.shape[-3], ctx.scale)
        return grad_left, grad_right, None, None


class _Softmax(Kernel):
    """(scores, mask, causal)"""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return cast(Tensor, _softmax(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mask_shape = None if inputs[1] is None else inputs[1].shape
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_scores = _SoftmaxBackward.call(*ctx.saved_tensors, grad)
        if not ctx.needs_input_grad[1]:
            return grad_scores, None, None
        if ctx.mask_shape[-1] == 1:  # softmax ignores it, and a sum would give only rounding error
            return grad_scores, grad_scores.new_zeros(ctx.mask_shape), None
        return grad_scores, grad_scores, None  # autograd sums it to the mask's shape


class _SoftmaxBackward(BackwardKernel):
    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return cast(Tensor, _softmax_backward(*arguments))
