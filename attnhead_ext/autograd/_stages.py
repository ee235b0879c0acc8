"""The operators behind the three stages of a head, and their derivatives."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from attnhead_ext import kernels, reference, spec
from attnhead_ext.autograd._operator import ByName, Context, Operator, Tensors, keep
from attnhead_ext.autograd._routes import is_exporting_to_onnx
from attnhead_ext.autograd._shards import on_shards
from attnhead_ext.kernels import Backend
from attnhead_ext.spec import SymInt


def product(left: Tensor, right: Tensor, heads: int, scale: float) -> Tensor:
    """scale * left @ right, with `heads` heads.

    An operand with fewer heads is shared by a group, and a result with fewer is the group's sum.
    Each derivative is again such a product.
    """
    return _product(_Factors(left, right, heads, scale))  # type: ignore[no-any-return]


def per_head_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    if is_exporting_to_onnx():
        return reference.aggregate_values(left, right.to(left.dtype)) * scale
    return on_shards(lambda a, b: [product(a, b, a.shape[-3], scale)], (left, right))[0]


def softmax(scores: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    if is_exporting_to_onnx():
        return reference.masked_softmax(scores, mask, causal=causal)
    mask = None if mask is None else spec.with_dimensions(mask, scores.ndim)
    return on_shards(lambda a, b: [_softmax(_SoftmaxInputs(a, b, causal))], (scores, mask))[0]


def _softmax_gradient(pattern: Tensor, grad: Tensor) -> Tensor:
    return _softmax_backward(_PatternGradient(pattern, grad))  # type: ignore[no-any-return]


class _Factors(NamedTuple):
    left: Tensor
    right: Tensor
    heads: SymInt
    scale: float


class _Product(Operator[_Factors]):
    name, arguments, returns = "_product", _Factors, "Tensor"

    def allocate(self, call: _Factors) -> Tensor:
        return kernels.new_product(call.left, call.right, call.heads)

    def run(self, backend: Backend, call: _Factors) -> Tensor:
        return kernels.product(backend, *call)

    def save(self, ctx: Context, call: _Factors, outputs: Tensor) -> None:
        ctx.heads, ctx.scale = call.heads, call.scale
        keep(ctx, call.left, call.right)

    def gradients(self, ctx: Context, needed: Mapping[str, bool], of_outputs: Tensors) -> ByName:
        (left, right), (grad,), found = ctx.saved_tensors, of_outputs, {}
        assert grad is not None
        if needed["left"]:
            found["left"] = product(grad, right.mT, left.shape[-3], ctx.scale)
        if needed["right"] and right.stride(-2) == 1:
            # As for K^T. A gradient laid out like its tensor needs no copy to be accumulated.
            found["right"] = product(grad.mT, left, right.shape[-3], ctx.scale).mT
        elif needed["right"]:
            found["right"] = product(left.mT, grad, right.shape[-3], ctx.scale)
        return found

    def tangents(self, ctx: Context, of_arguments: ByName) -> Tensor:
        left, right = ctx.saved_tensors
        pairs = ((of_arguments["left"], right), (left, of_arguments["right"]))
        first, *others = (
            product(a, b, ctx.heads, ctx.scale) for a, b in pairs if not (a is None or b is None)
        )
        return sum(others, first)


class _SoftmaxInputs(NamedTuple):
    scores: Tensor
    mask: Tensor | None
    causal: bool


class _Softmax(Operator[_SoftmaxInputs]):
    name, arguments, returns = "_softmax", _SoftmaxInputs, "Tensor"

    def allocate(self, call: _SoftmaxInputs) -> Tensor:
        return call.scores.new_empty(call.scores.shape)

    def run(self, backend: Backend, call: _SoftmaxInputs) -> Tensor:
        return kernels.softmax(backend, *call)

    def save(self, ctx: Context, call: _SoftmaxInputs, outputs: Tensor) -> None:
        ctx.mask_shape = None if call.mask is None else call.mask.shape
        keep(ctx, outputs)

    def gradients(self, ctx: Context, needed: Mapping[str, bool], of_outputs: Tensors) -> ByName:
        (pattern,), (grad,) = ctx.saved_tensors, of_outputs
        assert grad is not None
        grad_scores = _softmax_gradient(pattern, grad)
        if not needed["mask"]:
            return {"scores": grad_scores}
        if ctx.mask_shape[-1] == 1:  # softmax ignores it, and a sum would give only rounding error
            return {"scores": grad_scores, "mask": grad_scores.new_zeros(ctx.mask_shape)}
        return {"scores": grad_scores, "mask": grad_scores}  # autograd sums it to the mask's shape

    def tangents(self, ctx: Context, of_arguments: ByName) -> Tensor:
        (pattern,) = ctx.saved_tensors
        first, *others = (x for x in of_arguments.values() if x is not None)
        of_logits = sum(others, first).to(pattern.dtype).expand_as(pattern)
        return _softmax_gradient(pattern, of_logits)  # softmax's Jacobian is symmetric


class _PatternGradient(NamedTuple):
    pattern: Tensor
    grad: Tensor


class _SoftmaxBackward(Operator[_PatternGradient]):
    name, arguments, returns = "_softmax_backward", _PatternGradient, "Tensor"

    def allocate(self, call: _PatternGradient) -> Tensor:
        return call.pattern.new_empty(call.pattern.shape)

    def run(self, backend: Backend, call: _PatternGradient) -> Tensor:
        return kernels.softmax_backward(backend, *call)

    def save(self, ctx: Context, call: _PatternGradient, outputs: Tensor) -> None:
        keep(ctx, *call)

    def gradients(self, ctx: Context, needed: Mapping[str, bool], of_outputs: Tensors) -> ByName:
        (pattern, grad), (outer,) = ctx.saved_tensors, of_outputs
        assert outer is not None
        of_pattern = _centred_product(pattern, grad, outer) - grad * _row_dots(pattern, outer)
        return {"pattern": of_pattern.to(pattern.dtype), "grad": _softmax_gradient(pattern, outer)}

    def tangents(self, ctx: Context, of_arguments: ByName) -> Tensor:
        pattern, grad = ctx.saved_tensors
        t_pattern, t_grad = of_arguments["pattern"], of_arguments["grad"]
        parts = [] if t_grad is None else [_softmax_gradient(pattern, t_grad)]
        if t_pattern is not None:
            parts.append(_centred_product(pattern, grad, t_pattern))
            parts.append(-pattern * _row_dots(t_pattern, grad))
        return sum(parts[1:], parts[0]).to(pattern.dtype)


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left.to(spec.arithmetic_dtype(left.dtype)) * right).sum(-1, keepdim=True)


def _centred_product(pattern: Tensor, grad: Tensor, factor: Tensor) -> Tensor:
    """Softmax's backward is this with the pattern as the factor."""
    return factor * (grad - _row_dots(pattern, grad))


_product, _softmax, _softmax_backward = _Product(), _Softmax(), _SoftmaxBackward()
