"""Attention's two operators, and their derivatives."""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from attnhead_ext.ops import _derivatives, _passes
from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._library import (
    Operator,
    Tensors,
    is_ordinary,
    keep,
    needs_gradient,
    on_device,
    plain_apply,
    register,
)
from attnhead_ext.ops._problem import SCHEMA, TENSOR_FIELDS, Problem, Results
from attnhead_ext.ops._shards import on_shards

_DIFFERENTIABLE_FIELDS: Final = 5  # q, k, v, mask and sinks
_MASK, _SLOPES = map(Problem._fields.index, ("mask", "slopes"))
_BEFORE_PROBLEM: Final = 6  # arguments of the backward operator


def attend(problem: Problem, needs_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Returns (out, lse or None)."""
    tensors, leaves = problem[:TENSOR_FIELDS], problem[:_DIFFERENTIABLE_FIELDS]
    if not is_ordinary(tensors):
        numbers = (*problem[TENSOR_FIELDS:], torch.is_grad_enabled())
        out, lse = on_shards(
            lambda *own: _attention(*own, *numbers)[:2], tensors, problem.heads_dims()
        )
    elif needs_gradient(leaves):
        out, lse = _apply_ordinary(*leaves, problem, needs_lse)
    else:
        out, lse, _ = on_device(_passes.forward, problem.q, problem, needs_lse, False)
    return out, lse if needs_lse else None


class _Attention(Operator):
    """Returns the fields of Results. `trains` says that backward may follow."""

    schema = f"_attention({SCHEMA}, bool trains) -> (Tensor, Tensor, Tensor?)"

    @staticmethod
    def allocate(*arguments: Any) -> Tensors:
        problem, trains = Problem(*arguments[:-1]), arguments[-1]
        return problem.new_out(), problem.new_lse(), problem.new_row_state() if trains else None

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Tensors:
        return tuple(_passes.forward(backend, Problem(*arguments[:-1]), True, arguments[-1]))

    @staticmethod
    def takes_more_batch_dimensions(*arguments: Any) -> bool:
        return Problem(*arguments[:-1]).query_spans is None

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        if outputs[2] is not None:
            ctx.mark_non_differentiable(outputs[2])
        ctx.numbers = arguments[TENSOR_FIELDS:-1]
        keep(ctx, *outputs, *arguments[:TENSOR_FIELDS])

    @staticmethod
    def gradients(ctx: Any, *of_outputs: Any) -> Tensors:
        grad_out, grad_lse = of_outputs[:2]
        out, lse, row_state, *tensors = ctx.saved_tensors
        _refuse_slopes(ctx.needs_input_grad[_SLOPES])
        if row_state is None:  # a graph that was traced without gradients
            out, lse, row_state = _attention(*tensors, *ctx.numbers, True)
        if grad_out is None:
            grad_out = out.new_zeros(()).expand_as(out)
        results = (out, lse, row_state, ctx.needs_input_grad[_MASK])
        grads: Tensors = _attention_backward(grad_out, grad_lse, *results, *tensors, *ctx.numbers)
        return grads

    @staticmethod
    def tangents(ctx: Any, *of_arguments: Any) -> Tensors:
        _refuse_slopes(of_arguments[_SLOPES] is not None)
        problem = Problem(*ctx.saved_tensors[len(Results._fields) :], *ctx.numbers)
        return *_derivatives.tangents(problem, of_arguments[:_DIFFERENTIABLE_FIELDS]), None


class _OrdinaryAttention(torch.autograd.Function):
    """The same for ordinary tensors, in the form that takes torch the least time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, _, _, mask, sinks, problem, needs_lse = arguments
        needs_lse = needs_lse or mask is not None or sinks is not None  # for their gradients
        results = on_device(_passes.forward, q, problem, needs_lse, True)
        ctx.numbers = problem[TENSOR_FIELDS:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, *problem[:TENSOR_FIELDS])
        return results.out, results.lse

    @staticmethod
    def backward(ctx: Any, *of_outputs: Any) -> Any:
        return *_Attention.gradients(ctx, *of_outputs), None, None


class _AttentionBackward(Operator):
    """An operator of its own, so that per-example gradients stay on the fused kernels.

    Its derivatives go to the problem's tensors directly, and so none go to forward's results.
    """

    schema = (
        "_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor? lse, "
        f"Tensor row_state, bool mask_needs_grad, {SCHEMA})"
        " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
    )

    @staticmethod
    def allocate(*arguments: Any) -> Tensors:
        problem = Problem(*arguments[_BEFORE_PROBLEM:])
        others = (problem.mask if arguments[_BEFORE_PROBLEM - 1] else None, problem.sinks)
        return *problem.new_gradients(), *(x if x is None else x.new_empty(x.shape) for x in others)

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Tensors:
        grad_out, grad_lse, out, lse, row_state, mask_needs_grad = arguments[:_BEFORE_PROBLEM]
        problem, results = Problem(*arguments[_BEFORE_PROBLEM:]), Results(out, lse, row_state)
        return _passes.backward(backend, problem, results, grad_out, grad_lse, mask_needs_grad)

    @staticmethod
    def takes_more_batch_dimensions(*arguments: Any) -> bool:
        return Problem(*arguments[_BEFORE_PROBLEM:]).query_spans is None

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        ctx.numbers = arguments[_BEFORE_PROBLEM + TENSOR_FIELDS :]
        ctx.mask_needs_grad = arguments[_BEFORE_PROBLEM - 1]
        keep(ctx, *arguments[: _BEFORE_PROBLEM - 1], *arguments[_BEFORE_PROBLEM:][:TENSOR_FIELDS])

    @staticmethod
    def gradients(ctx: Any, *of_outputs: Any) -> Tensors:
        grad_out, grad_lse, _, _, _, *tensors = ctx.saved_tensors
        problem, needs = Problem(*tensors, *ctx.numbers), ctx.needs_input_grad
        _refuse_slopes(needs[_BEFORE_PROBLEM + _SLOPES])
        found: list[Tensor | None] = [None] * _BEFORE_PROBLEM
        if needs[0] or needs[1]:
            found[0], of_grad_lse = _derivatives.tangents(problem, of_outputs)
            found[1] = None if grad_lse is None else of_grad_lse
        return found + _derivatives.curvature(problem, of_outputs, grad_out, grad_lse)

    @staticmethod
    def tangents(ctx: Any, *of_arguments: Any) -> Tensors:
        grad_out, grad_lse, out, lse, row_state, *tensors = ctx.saved_tensors
        (t_grad_out, t_grad_lse), direction = of_arguments[:2], of_arguments[_BEFORE_PROBLEM:]
        problem = Problem(*tensors, *ctx.numbers)
        _refuse_slopes(direction[_SLOPES] is not None)
        if t_grad_out is None:
            t_grad_out = torch.zeros_like(grad_out)
        results = (out, lse, row_state, ctx.mask_needs_grad)
        linear = _attention_backward(t_grad_out, t_grad_lse, *results, *problem)
        curved = _derivatives.curvature(problem, direction, grad_out, grad_lse)
        return tuple(None if a is None else a + b for a, b in zip(linear, curved, strict=True))


def _refuse_slopes(vary: bool) -> None:
    if vary:
        raise NotImplementedError(
            "alibi_slopes has no derivative. Detach it, or pass the learned bias as the mask"
        )


_attention = register(_Attention)
_attention_backward = register(_AttentionBackward)
_apply_ordinary = plain_apply(_OrdinaryAttention)
