"""Attention's two operators, and their derivatives."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext import kernels
from attnhead_ext.autograd import _higher_order
from attnhead_ext.autograd._dense import attend_densely
from attnhead_ext.autograd._operator import ByName, Context, Operator, Tensors, keep
from attnhead_ext.autograd._routes import is_exporting_to_onnx, ordinary_gradient
from attnhead_ext.autograd._shards import on_shards
from attnhead_ext.compat import torch_internals
from attnhead_ext.kernels import Backend, Results
from attnhead_ext.spec import DIFFERENTIABLE_FIELDS, MAX_UNEVEN_HEADS, Problem, with_even_groups


def attend(problem: Problem, needs_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Returns (out, lse or None)."""
    needs_gradient = ordinary_gradient(problem)
    if needs_gradient is None:
        if is_exporting_to_onnx():
            return _written_out(problem, needs_lse), None
        out, lse = _through_the_dispatcher(problem)
    elif needs_gradient:
        problem = _without_repeated_rows(problem)
        out, lse = _apply_ordinary(*problem.differentiable(), problem, needs_lse)
    else:
        out, lse, _ = kernels.on_device(kernels.forward, problem.q, problem, needs_lse, False)
    return out, lse if needs_lse else None


def _without_repeated_rows(problem: Problem) -> Problem:
    """Padding that was expanded over the queries is then known for a key mask, by its shape."""
    mask = problem.mask
    if mask is None or mask.dtype != torch.bool or mask.stride(-2) != 0:
        return problem
    return problem._replace(mask=mask[..., :1, :])


def will_train(problem: Problem) -> bool:
    """Whether `attend` prepares for backward. A transform may hide that a gradient is needed."""
    needs_gradient = ordinary_gradient(problem)
    return torch.is_grad_enabled() if needs_gradient is None else needs_gradient


def with_usable_groups(problem: Problem) -> Problem:
    """Only inference reads uneven groups in place. An exported program may yet be trained."""
    if not problem.group_ends:
        return problem
    if torch.compiler.is_dynamo_compiling():
        infers = not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    else:
        infers = ordinary_gradient(problem) is False
    fits = problem.q.shape[-3] <= MAX_UNEVEN_HEADS
    return problem if infers and fits else with_even_groups(problem)


def _written_out(problem: Problem, needs_lse: bool) -> Tensor:
    if needs_lse or problem.query_spans is not None or problem.dropout_p > 0:
        raise NotImplementedError(
            "attention cannot be exported to ONNX with lse, packed sequences or dropout. Call "
            "eval() on the model first"
        )
    out, _ = attend_densely(with_even_groups(problem.with_starts_as_mask()))
    if not problem.tokens_first:
        return out
    return out.transpose(-3, -2).contiguous().transpose(-3, -2)  # the model may take a view


def _through_the_dispatcher(problem: Problem) -> tuple[Tensor, Tensor | None]:
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
    operator, trains = (_traced_attention, True) if is_traced else (_attention, will_train(problem))
    out, lse = on_shards(
        lambda *own: operator(_ForwardInputs(problem.with_tensors(own), trains))[:2],
        problem.tensors(),
        problem.heads_dims(),
    )
    return out, lse


class _ForwardInputs(NamedTuple):
    problem: Problem
    trains: bool  # backward may follow


class _BackwardInputs(NamedTuple):
    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor | None
    row_state: Tensor
    mask_needs_grad: bool
    problem: Problem


class _Attention(Operator[_ForwardInputs]):
    name, arguments = "_attention", _ForwardInputs
    returns = "(Tensor, Tensor, Tensor?)"  # the fields of Results

    def allocate(self, call: _ForwardInputs) -> Tensors:
        return tuple(kernels.new_results(call.problem, True, call.trains))

    def run(self, backend: Backend, call: _ForwardInputs) -> Tensors:
        return tuple(kernels.forward(backend, call.problem, True, call.trains))

    def takes_more_batch_dimensions(self, call: _ForwardInputs) -> bool:
        return call.problem.query_spans is None

    def save(
        self, ctx: Context, call: _ForwardInputs, outputs: tuple[Tensor, Tensor, Tensor]
    ) -> None:
        if (row_state := Results(*outputs).row_state) is not None:
            ctx.mark_non_differentiable(row_state)
        ctx.numbers = call.problem.numbers()
        keep(ctx, *outputs, *call.problem.tensors())

    def gradients(self, ctx: Context, needed: Mapping[str, bool], of_outputs: Tensors) -> ByName:
        _refuse_slopes(needed["slopes"])
        grads = _gradients(ctx, of_outputs[0], of_outputs[1], needed["mask"])
        return dict(zip(DIFFERENTIABLE_FIELDS, grads, strict=True))

    def tangents(self, ctx: Context, of_arguments: ByName) -> Tensors:
        _refuse_slopes(of_arguments["slopes"] is not None)
        _, _, _, *tensors = ctx.saved_tensors
        return *_higher_order.jvp(Problem.joined(tensors, ctx.numbers), of_arguments), None


class _TracedAttention(_Attention):
    """For torch.jit.trace, which takes no optional result. It always trains."""

    name, returns = "_traced_attention", "(Tensor, Tensor, Tensor)"


class _OrdinaryAttention(torch.autograd.Function):
    """The same for ordinary tensors, in the form that takes torch the least time."""

    @staticmethod
    def forward(
        ctx: Context,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        sinks: Tensor | None,
        problem: Problem,
        needs_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        # The gradients of a bias and of sinks need it.
        needs_lse = needs_lse or sinks is not None or (mask is not None and mask.requires_grad)
        results = kernels.on_device(kernels.forward, q, problem, needs_lse, True)
        ctx.numbers = problem.numbers()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, *problem.tensors())
        return results.out, results.lse

    @staticmethod
    def backward(ctx: Context, *of_outputs: Tensor | None) -> Tensors:
        grad_out, grad_lse = of_outputs
        mask_needs_grad = ctx.needs_input_grad[DIFFERENTIABLE_FIELDS.index("mask")]
        return *_gradients(ctx, grad_out, grad_lse, mask_needs_grad), None, None


def _gradients(
    ctx: Context, grad_out: Tensor | None, grad_lse: Tensor | None, mask_needs_grad: bool
) -> Tensors:
    """Of DIFFERENTIABLE_FIELDS, on either route."""
    out, lse, row_state, *tensors = ctx.saved_tensors
    problem = Problem.joined(tensors, ctx.numbers)
    if row_state is None:  # a graph that was traced without gradients
        out, lse, row_state = _attention(_ForwardInputs(problem, trains=True))
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    grads: Tensors = _attention_backward(
        _BackwardInputs(grad_out, grad_lse, out, lse, row_state, mask_needs_grad, problem)
    )
    return grads


class _AttentionBackward(Operator[_BackwardInputs]):
    """An operator of its own, so that per-example gradients stay on the fused kernels.

    Its derivatives go to the problem's tensors directly, and so none go to forward's results.
    """

    name, arguments = "_attention_backward", _BackwardInputs
    returns = "(Tensor, Tensor, Tensor, Tensor?, Tensor?)"  # of DIFFERENTIABLE_FIELDS

    def allocate(self, call: _BackwardInputs) -> Tensors:
        others = (call.problem.mask if call.mask_needs_grad else None, call.problem.sinks)
        grads = kernels.new_gradients(call.problem)
        return *grads, *(x if x is None else x.new_empty(x.shape) for x in others)

    def run(self, backend: Backend, call: _BackwardInputs) -> Tensors:
        results = Results(call.out, call.lse, call.row_state)
        return kernels.backward(
            backend, call.problem, results, call.grad_out, call.grad_lse, call.mask_needs_grad
        )

    def takes_more_batch_dimensions(self, call: _BackwardInputs) -> bool:
        return call.problem.query_spans is None

    def save(self, ctx: Context, call: _BackwardInputs, outputs: Tensors) -> None:
        ctx.numbers, ctx.mask_needs_grad = call.problem.numbers(), call.mask_needs_grad
        given = (call.grad_out, call.grad_lse, call.out, call.lse, call.row_state)
        keep(ctx, *given, *call.problem.tensors())

    def gradients(self, ctx: Context, needed: Mapping[str, bool], of_outputs: Tensors) -> ByName:
        _refuse_slopes(needed["slopes"])
        call, direction = (
            self._saved(ctx),
            dict(zip(DIFFERENTIABLE_FIELDS, of_outputs, strict=True)),
        )
        found = _higher_order.hvp(call.problem, direction, call.grad_out, call.grad_lse)
        if needed["grad_out"] or needed["grad_lse"]:
            found["grad_out"], of_grad_lse = _higher_order.jvp(call.problem, direction)
            found["grad_lse"] = None if call.grad_lse is None else of_grad_lse
        return found

    def tangents(self, ctx: Context, of_arguments: ByName) -> Tensors:
        _refuse_slopes(of_arguments["slopes"] is not None)
        call, t_grad_out = self._saved(ctx), of_arguments["grad_out"]
        t_grad_out = torch.zeros_like(call.grad_out) if t_grad_out is None else t_grad_out
        linear = self(call._replace(grad_out=t_grad_out, grad_lse=of_arguments["grad_lse"]))
        second = _higher_order.hvp(call.problem, of_arguments, call.grad_out, call.grad_lse)
        pairs = zip(DIFFERENTIABLE_FIELDS, linear, strict=True)
        return tuple(None if part is None else part + second[name] for name, part in pairs)

    @staticmethod
    def _saved(ctx: Context) -> _BackwardInputs:
        grad_out, grad_lse, out, lse, row_state, *tensors = ctx.saved_tensors
        problem = Problem.joined(tensors, ctx.numbers)
        return _BackwardInputs(
            grad_out, grad_lse, out, lse, row_state, ctx.mask_needs_grad, problem
        )


def _refuse_slopes(vary: bool) -> None:
    if vary:
        raise NotImplementedError(
            "alibi_slopes has no derivative. Detach it, or pass the learned bias as the mask"
        )


_attention, _attention_backward = _Attention(), _AttentionBackward()
_traced_attention = _TracedAttention()
_apply_ordinary = torch_internals.plain_apply(_OrdinaryAttention)
