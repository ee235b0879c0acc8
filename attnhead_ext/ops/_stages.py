"""The three stages of a head, each with its own forward and backward kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnhead_ext.ops import _arguments, _masks, _table
from attnhead_ext.ops._backend import Backend, arithmetic_dtype
from attnhead_ext.ops._library import Operator, Tensors, keep, register
from attnhead_ext.ops._shards import on_shards


def qk_scores(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """Returns `q @ k.mT * scale`, of shape [..., heads, queries, keys].

    q is [..., heads, queries, dim], and k is [..., kv heads, keys, dim], where the KV heads divide
    the heads. `scale` defaults to 1 / sqrt(dim).
    """
    queries, keys = _arguments.prepare_inputs(("q", q), ("k", k))
    _arguments.require_grouped_heads(("k", keys), ("q", queries))
    _arguments.require_same_size("dims", "k", keys.shape[-1], "q", queries.shape[-1])
    scale = _arguments.resolve_scale(scale, queries.shape[-1])
    scores = per_head_product(queries, keys.mT, scale)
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
    (pattern,) = on_shards(lambda *own: [_softmax(*own, causal)], (per_head, mask))
    return _arguments.shaped_like_inputs(pattern, scores)


def aggregate_values(pattern: Tensor, v: Tensor) -> Tensor:
    """Returns `pattern @ v`, of shape [..., heads, queries, value dim].

    pattern is [..., heads, queries, keys], and v is [..., kv heads, keys, value dim].
    """
    weights, values = _arguments.prepare_inputs(("pattern", pattern), ("v", v))
    _arguments.require_grouped_heads(("v", values), ("pattern", weights))
    _arguments.require_same_size("keys", "v", values.shape[-2], "pattern", weights.shape[-1])
    out = per_head_product(weights, values, 1.0)
    return _arguments.shaped_like_inputs(out, pattern, v)


def per_head_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return on_shards(lambda a, b: [product(a, b, a.shape[-3], scale)], (left, right))[0]


class _Product(Operator):
    """scale * left @ right, with `heads` heads.

    An operand with fewer heads is shared by a group, and a result with fewer is the group's sum.
    Each derivative is again such a product.
    """

    schema = "_product(Tensor left, Tensor right, SymInt heads, float scale) -> Tensor"

    @staticmethod
    def allocate(*arguments: Any) -> Any:
        left, right, heads, _ = arguments
        return left.new_empty((*left.shape[:-3], heads, left.shape[-2], right.shape[-1]))

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Any:
        left, right, heads, scale = arguments
        out = _Product.allocate(*arguments)
        if 0 in (left.numel(), right.numel(), heads):
            return out.zero_()
        _table.require_stages(backend)
        backend.kernels.product(backend.handles(left, right, out), scale)
        return out

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        left, right, ctx.heads, ctx.scale = arguments
        keep(ctx, left, right)

    @staticmethod
    def gradients(ctx: Any, *of_outputs: Any) -> Tensors:
        (left, right), (grad,) = ctx.saved_tensors, of_outputs
        grad_left = grad_right = None
        if ctx.needs_input_grad[0]:
            grad_left = product(grad, right.mT, left.shape[-3], ctx.scale)
        if ctx.needs_input_grad[1] and right.stride(-2) == 1:
            # As for K^T. A gradient laid out like its tensor needs no copy to be accumulated.
            grad_right = product(grad.mT, left, right.shape[-3], ctx.scale).mT
        elif ctx.needs_input_grad[1]:
            grad_right = product(left.mT, grad, right.shape[-3], ctx.scale)
        return grad_left, grad_right

    @staticmethod
    def tangents(ctx: Any, *of_arguments: Any) -> Any:
        left, right = ctx.saved_tensors
        pairs = ((of_arguments[0], right), (left, of_arguments[1]))
        first, *others = (
            product(a, b, ctx.heads, ctx.scale) for a, b in pairs if not (a is None or b is None)
        )
        return sum(others, first)


class _Softmax(Operator):
    schema = "_softmax(Tensor scores, Tensor? mask, bool causal) -> Tensor"

    @staticmethod
    def allocate(*arguments: Any) -> Any:
        return arguments[0].new_empty(arguments[0].shape)

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Any:
        scores, mask, causal = arguments
        pattern = _Softmax.allocate(scores)
        mask = None if mask is None else _masks.readable(mask, scores.dtype)
        _table.require_stages(backend)
        backend.kernels.softmax(backend.handles(scores, mask, pattern), causal)
        return pattern

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        ctx.mask_shape = None if arguments[1] is None else arguments[1].shape
        keep(ctx, outputs)

    @staticmethod
    def gradients(ctx: Any, *of_outputs: Any) -> Tensors:
        grad_scores = _softmax_backward(*ctx.saved_tensors, *of_outputs)
        if not ctx.needs_input_grad[1]:
            return (grad_scores,)
        if ctx.mask_shape[-1] == 1:  # softmax ignores it, and a sum would give only rounding error
            return grad_scores, grad_scores.new_zeros(ctx.mask_shape)
        return grad_scores, grad_scores  # autograd sums it to the mask's shape

    @staticmethod
    def tangents(ctx: Any, *of_arguments: Any) -> Any:
        (pattern,) = ctx.saved_tensors
        first, *others = (x for x in of_arguments if x is not None)
        of_logits = sum(others, first).to(pattern.dtype).expand_as(pattern)
        return _softmax_backward(pattern, of_logits)  # softmax's Jacobian is symmetric


class _SoftmaxBackward(Operator):
    schema = "_softmax_backward(Tensor pattern, Tensor grad) -> Tensor"
    allocate = staticmethod(_Softmax.allocate)

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Any:
        grad_scores = _Softmax.allocate(*arguments)
        _table.require_stages(backend)
        backend.kernels.softmax_backward(backend.handles(*arguments, grad_scores))
        return grad_scores

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        keep(ctx, *arguments)

    @staticmethod
    def gradients(ctx: Any, *of_outputs: Any) -> Tensors:
        (pattern, grad), (outer,) = ctx.saved_tensors, of_outputs
        of_pattern = _centred_product(pattern, grad, outer) - grad * _row_dots(pattern, outer)
        return of_pattern.to(pattern.dtype), _softmax_backward(pattern, outer)

    @staticmethod
    def tangents(ctx: Any, *of_arguments: Any) -> Any:
        (pattern, grad), (t_pattern, t_grad, _) = ctx.saved_tensors, of_arguments
        tangent: Any = 0 if t_grad is None else _softmax_backward(pattern, t_grad)
        if t_pattern is not None:
            tangent = tangent + _centred_product(pattern, grad, t_pattern)
            tangent = tangent - pattern * _row_dots(t_pattern, grad)
        return tangent.to(pattern.dtype)


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left.to(arithmetic_dtype(left.dtype)) * right).sum(-1, keepdim=True)


def _centred_product(pattern: Tensor, grad: Tensor, factor: Tensor) -> Tensor:
    """Softmax's backward is this with the pattern as the factor."""
    return factor * (grad - _row_dots(pattern, grad))


product, _softmax, _softmax_backward = map(register, (_Product, _Softmax, _SoftmaxBackward))
