"""Attention's two operators, and the autograd Functions around them."""

from typing import Any, Final

import torch
from torch import Tensor

from attnhead_ext.ops import _passes
from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._library import (
    BackwardKernel,
    Kernel,
    define_operator,
    is_ordinary,
    on_device,
)
from attnhead_ext.ops._problem import SCHEMA, TENSOR_FIELDS, Problem, Results

_DIFFERENTIABLE_FIELDS: Final = 5  # q, k, v, mask and sinks


def attend(problem: Problem, needs_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Returns (out, lse or None)."""
    trains = torch.is_grad_enabled()
    if not is_ordinary(problem[:TENSOR_FIELDS]):
        out, lse, _ = _Attention.call(*problem, trains)
        return out, lse if needs_lse else None
    leaves = problem[:_DIFFERENTIABLE_FIELDS]
    for leaf in leaves:
        if trains and leaf is not None and leaf.requires_grad:
            out, lse = _apply_ordinary(*leaves, problem, needs_lse)
            return out, lse if needs_lse else None
    out, lse, _ = on_device(_passes.forward, problem.q, problem, needs_lse, False)
    return out, lse


def _allocate(*arguments: Any) -> tuple[Tensor | None, ...]:
    problem, trains = Problem(*arguments[:-1]), arguments[-1]
    return problem.new_out(), problem.new_lse(), problem.new_row_state() if trains else None


def _run(backend: Backend, *arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(_passes.forward(backend, Problem(*arguments[:-1]), True, arguments[-1]))


def _allocate_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    mask_needs_grad, problem = arguments[5], Problem(*arguments[6:])
    others = (problem.mask if mask_needs_grad else None, problem.sinks)
    return *problem.new_gradients(), *(x if x is None else x.new_empty(x.shape) for x in others)


def _run_backward(backend: Backend, *arguments: Any) -> tuple[Tensor | None, ...]:
    grad_out, grad_lse, out, lse, row_state, mask_needs_grad = arguments[:6]
    problem, results = Problem(*arguments[6:]), Results(out, lse, row_state)
    return _passes.backward(backend, problem, results, grad_out, grad_lse, mask_needs_grad)


_attention = define_operator(
    f"_attention({SCHEMA}, bool trains) -> (Tensor, Tensor, Tensor?)", _run, _allocate
)
_attention_backward = define_operator(
    "_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor? lse, "
    f"Tensor row_state, bool mask_needs_grad, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _run_backward,
    _allocate_backward,
)


class _Attention(Kernel):
    """Takes the fields of a Problem and whether backward may follow. Returns those of Results."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _attention(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        if output[2] is not None:
            ctx.mark_non_differentiable(output[2])
        _save(ctx, inputs[:-1], output)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> Any:
        out, lse, row_state, *tensors = ctx.saved_tensors
        if grad_out is None:
            grad_out = out.new_zeros(()).expand_as(out)
        arguments = (grad_out, grad_lse, out, lse, row_state, ctx.needs_input_grad[3], *tensors)
        if torch.is_grad_enabled() or not is_ordinary(arguments):
            grads = _AttentionBackward.call(*arguments, *ctx.numbers)
        else:
            grads = on_device(_run_backward, out, *arguments, *ctx.numbers)
        return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


class _OrdinaryAttention(torch.autograd.Function):
    """The same for ordinary tensors, in the form that takes torch the least time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, _, _, mask, sinks, problem, needs_lse = arguments
        needs_lse = needs_lse or mask is not None or sinks is not None  # for their gradients
        results = on_device(_passes.forward, q, problem, needs_lse, True)
        _save(ctx, problem, results)
        return results.out, results.lse

    backward = staticmethod(_Attention.backward)


# Function.apply only adds a search for transforms, which `is_ordinary` has done.
_apply_ordinary = super(torch.autograd.Function, _OrdinaryAttention).apply


def _save(ctx: Any, problem: tuple[Any, ...], results: tuple[Tensor | None, ...]) -> None:
    ctx.numbers = problem[TENSOR_FIELDS:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*results, *problem[:TENSOR_FIELDS])


class _AttentionBackward(BackwardKernel):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _attention_backward(*arguments)
