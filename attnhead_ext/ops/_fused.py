"""Attention on the fused kernels: the CPU's for every dtype, and the tensor cores' for 16 bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._problem import Backward, Gradients, Problem, Results

_CHUNK = 8  # the 16-bit elements in one 16-byte copy


def fits_tensor_cores(backend: Backend, problem: Problem, may_copy_keys: bool = True) -> bool:
    return (
        backend.cuda is not None
        and problem.q.element_size() == 2
        and max(problem.q.shape[-1], problem.v.shape[-1]) <= backend.cuda.max_fused_dim
        and backend.cuda.has_tensor_cores()
        and (may_copy_keys or (_is_chunked(problem.k) and _is_chunked(problem.v)))
    )


def forward(backend: Backend, problem: Problem, results: Results) -> None:
    written = backend.handles(*results, _tile_counter(backend, problem))
    backend.kernels.attention(problem.exported(backend), written)


def on_tensor_cores(
    run: Callable[[Backend, Problem, Results], None],
    backend: Backend,
    problem: Problem,
    results: Results,
) -> None:
    chunked, value_dim = chunked_problem(problem), problem.v.shape[-1]
    if value_dim % _CHUNK == 0:
        return run(backend, chunked, results)
    padded = chunked.new_out()
    run(backend, chunked, results._replace(out=padded))
    results.out.copy_(padded[..., :value_dim])


def backward_on_cpu(backend: Backend, problem: Problem, given: Backward) -> Gradients:
    sums = problem.new_gradients(problem.arithmetic)
    _backward(backend, problem, given, sums, None)
    return problem.rounded(sums)


def backward_on_tensor_cores(backend: Backend, problem: Problem, given: Backward) -> Gradients:
    assert backend.cuda is not None
    chunked = chunked_problem(problem)
    q, v = chunked.q, chunked.v
    per_head = backend.cuda.workspace_shape(q.shape[-2], q.shape[-1], v.shape[-1])
    workspace = q.new_zeros((*q.shape[:-2], *per_head), dtype=torch.float32)
    results = given.results._replace(out=_chunked(given.results.out))
    grad_out = _chunked(given.grad_out)
    if backend.hopper and grad_out.stride(-2) == 0:
        # TMA cannot repeat a row, and other kernels than forward's might round scores otherwise.
        grad_out = _chunked(grad_out.contiguous())
    given = given._replace(results=results, grad_out=grad_out)
    padded = chunked.new_gradients()
    _backward(backend, chunked, given, padded, workspace)
    if (q.shape, v.shape) == (problem.q.shape, problem.v.shape):
        return padded
    grads = problem.new_gradients()
    for grad, source in zip(grads, padded, strict=True):
        grad.copy_(source[..., : grad.shape[-1]])
    return grads


def _backward(
    backend: Backend, problem: Problem, given: Backward, grads: Gradients, workspace: Tensor | None
) -> None:
    results, grad_out, grad_lse, grad_mask = given
    backend.kernels.attention_backward(
        problem.exported(backend),
        backend.handles(results.out, None, results.row_state, _tile_counter(backend, problem)),
        backend.handles(grad_out, grad_lse, *grads, grad_mask, workspace),
    )


def _tile_counter(backend: Backend, problem: Problem) -> Tensor | None:
    return problem.q.new_zeros((), dtype=torch.int32) if backend.hopper else None


def _is_chunked(tensor: Tensor) -> bool:
    """Whether its rows are whole, aligned chunks."""
    aligned = tensor.data_ptr() % 16 == 0 and all(s % _CHUNK == 0 for s in tensor.stride()[:-1])
    return aligned and tensor.stride(-1) == 1 and tensor.shape[-1] % _CHUNK == 0


def _chunked(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a zero-padded copy."""
    if _is_chunked(tensor):
        return tensor
    dim = tensor.shape[-1]
    padded = tensor.new_empty((*tensor.shape[:-1], dim + -dim % _CHUNK))
    padded[..., :dim] = tensor
    padded[..., dim:] = 0
    return padded


def chunked_problem(problem: Problem) -> Problem:
    return problem._replace(q=_chunked(problem.q), k=_chunked(problem.k), v=_chunked(problem.v))
