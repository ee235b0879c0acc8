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
    if is_ordinary(problem[:TENSOR_FIELDS]):
        leaves = problem[:_DIFFERENTIABLE_FIELDS]
        if not (trains and any([x is not None and x.requires_grad for x in leaves])):
            results: Results = on_device(_passes.forward, problem.q, problem, needs_lse, False)
            return results[:2]
    out, lse, _ = _Attention.call(*problem, trains)
    return out, lse if needs_lse else None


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
    "_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, "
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
        ctx.numbers = inputs[TENSOR_FIELDS:-1]
        ctx.set_materialize_grads(False)
        if output[2] is not None:
            ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(*output, *inputs[:TENSOR_FIELDS])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None) -> Any:
        out, lse, row_state, *tensors = ctx.saved_tensors
        if grad_out is None:
            grad_out = out.new_zeros(()).expand_as(out)
        saved = (out, lse, row_state, ctx.needs_input_grad[3], *tensors, *ctx.numbers)
        grads = _AttentionBackward.call(grad_out, grad_lse, *saved)
        return grads + (None,) * (len(ctx.needs_input_grad) - len(grads))


class _AttentionBackward(BackwardKernel):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _attention_backward(*arguments)
