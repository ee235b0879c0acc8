"""The forward and the backward pass of attention: which kernels run, and what follows from them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from attnhead_ext import _dropout
from attnhead_ext.ops import _blockwise, _decode, _fused, _masks, _options, _table
from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._problem import Backward, Gradients, Problem, Results
from attnhead_ext.ops._table import Job

_FORWARD: dict[str, Callable[[Backend, Problem, Results], None]] = {
    _table.SM80_DECODE.name: partial(_fused.on_tensor_cores, _decode.fused),
    _table.SM90_FUSED.name: partial(_fused.on_tensor_cores, _fused.forward_on_hopper),
    _table.SM80_FUSED.name: partial(_fused.on_tensor_cores, _fused.forward),
    _table.BLOCKWISE_DECODE.name: _decode.on_stages,
    _table.BLOCKWISE.name: _blockwise.forward,
}


def forward(backend: Backend, problem: Problem, needs_lse: bool, trains: bool) -> Results:
    lse = problem.new_lse() if needs_lse else None
    results = Results(problem.new_out(), lse, problem.new_row_state() if trains else None)
    if backend.cuda is None:
        _options.require_valid_values(problem)
    if not problem.has_no_queries():
        _fill_in(backend, problem, results, trains)
    if problem.dropout_p > 0:  # the kernels only drop
        results.out.mul_(_dropout.factor(problem.dropout_p))
    return results


def _fill_in(backend: Backend, problem: Problem, results: Results, trains: bool) -> None:
    if backend.cuda is None:
        # Backward needs the scores bit for bit, and decoding sums them in another order.
        run = _decode.fused if not trains and _decode.fits(problem) else _fused.forward
        return run(backend, problem, results)
    kernel = _table.choose(backend, problem, Job.TRAINING if trains else Job.INFERENCE)
    return _FORWARD[kernel.name](backend, problem, results)


def backward(
    backend: Backend,
    problem: Problem,
    results: Results,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    mask_needs_grad: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v, the mask and the sinks."""
    mask, sinks = problem.mask if mask_needs_grad else None, problem.sinks
    # A bias that is the same for all of a row's keys has a gradient in closed form.
    shifts_rows = mask is not None and mask.shape[-1] == 1
    grad_mask = None if mask is None or shifts_rows else _masks.zeroed_gradient(mask, problem.q)
    unscaled, lse, row_state = results
    assert row_state is not None
    if row_state.shape[-1] > 2:
        row_state, unscaled = row_state[..., :2], row_state[..., 2:]
    factor = _dropout.factor(problem.dropout_p)
    if factor == 1:
        given = Backward(Results(results.out, lse, row_state), grad_out, grad_lse, grad_mask)
    else:
        saved = Results(unscaled.to(grad_out.dtype), lse, row_state)
        given = Backward(saved, grad_out * factor, grad_lse, grad_mask)
    grads = _gradients(backend, problem, given)

    grad_sinks = None
    if sinks is not None:
        per_row = _sink_gradients(sinks, factor * (grad_out * unscaled).sum(-1), given)
        grad_sinks = per_row.sum_to_size(*sinks.shape, 1).squeeze(-1).contiguous()
    if shifts_rows:
        grad_mask = _lse_gradients(given) if sinks is None else _lse_gradients(given) - per_row
        grad_mask = grad_mask.unsqueeze(-1)
    if mask is not None and grad_mask is not None:
        grad_mask = grad_mask.sum_to_size(mask.shape).to(mask.dtype).contiguous()
    return *grads, grad_mask, grad_sinks


def _gradients(backend: Backend, problem: Problem, given: Backward) -> Gradients:
    if problem.has_no_queries():
        return problem.rounded(problem.zeroed_sums())
    if backend.cuda is None:
        return _fused.backward_on_cpu(backend, problem, given)
    kernel = _table.choose(backend, problem, Job.BACKWARD)
    if kernel is _table.BLOCKWISE:
        return _blockwise.backward(backend, problem, given)
    return _fused.backward_on_tensor_cores(backend, problem, given, kernel is _table.SM90_FUSED)


def _sink_gradients(sinks: Tensor, dots: Tensor, given: Backward) -> Tensor:
    """Each row's part, from its dO . O. A sink is a key whose dP is zero."""
    lse = given.results.lse
    assert lse is not None
    per_row = (sinks[..., None] - lse).exp() * (_lse_gradients(given) - dots)
    return per_row.masked_fill(lse == -math.inf, 0)


def _lse_gradients(given: Backward) -> Tensor:
    """What the gradients of all of a row's logits add up to."""
    lse = given.results.lse
    assert lse is not None
    if given.grad_lse is None:
        return torch.zeros_like(lse)
    return given.grad_lse.masked_fill(lse == -math.inf, 0)
