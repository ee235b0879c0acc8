"""Attention on the fused kernels: the CPU's for every dtype, and the tensor cores' for 16 bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._problem import Backward, Gradients, Problem, Results

_CHUNK = 8  # the 16-bit elements in one 16-byte copy


def forward(backend: Backend, problem: Problem, results: Results) -> None:
    backend.kernels.attention(problem.exported(backend), backend.handles(*results, None))


def forward_on_hopper(backend: Backend, problem: Problem, results: Results) -> None:
    assert backend.cuda is not None
    written = backend.handles(*results, _tile_counter(problem))
    backend.cuda.hopper_attention(chunked_problem(problem, for_tma=True).exported(backend), written)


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
    _backward(backend, problem, given, sums)
    return problem.rounded(sums)


def backward_on_tensor_cores(
    backend: Backend, problem: Problem, given: Backward, hopper: bool
) -> Gradients:
    assert backend.cuda is not None
    chunked = chunked_problem(problem, for_tma=hopper)
    q, v = chunked.q, chunked.v
    per_head = backend.cuda.workspace_shape(q.shape[-2], q.shape[-1], v.shape[-1])
    workspace = q.new_zeros((*q.shape[:-2], *per_head), dtype=torch.float32)
    results = given.results._replace(out=_chunked(given.results.out))
    given = given._replace(results=results, grad_out=_chunked(given.grad_out, for_tma=hopper))
    padded = chunked.new_gradients()
    _backward(backend, chunked, given, padded, workspace, hopper)
    if (q.shape, v.shape) == (problem.q.shape, problem.v.shape):
        return padded
    grads = problem.new_gradients()
    for grad, source in zip(grads, padded, strict=True):
        grad.copy_(source[..., : grad.shape[-1]])
    return grads


def _backward(
    backend: Backend,
    problem: Problem,
    given: Backward,
    grads: Gradients,
    workspace: Tensor | None = None,
    hopper: bool = False,
) -> None:
    results, grad_out, grad_lse, grad_mask = given
    run, counter = backend.kernels.attention_backward, None
    if hopper:
        assert backend.cuda is not None
        run, counter = backend.cuda.hopper_attention_backward, _tile_counter(problem)
    run(
        problem.exported(backend),
        backend.handles(results.out, None, results.row_state, counter),
        backend.handles(grad_out, grad_lse, *grads, grad_mask, workspace),
    )


def _tile_counter(problem: Problem) -> Tensor:
    return problem.q.new_zeros((), dtype=torch.int32)


def is_chunked(tensor: Tensor) -> bool:
    """Whether its rows are whole, aligned chunks."""
    aligned = tensor.data_ptr() % 16 == 0 and all(s % _CHUNK == 0 for s in tensor.stride()[:-1])
    return aligned and tensor.stride(-1) == 1 and tensor.shape[-1] % _CHUNK == 0


def suits_tma(tensor: Tensor) -> bool:
    """TMA cannot repeat a row, and its strides have 40 bits."""
    repeats_a_row = tensor.stride(-2) == 0 and tensor.shape[-2] > 1
    return not repeats_a_row and max(tensor.stride()) * tensor.element_size() < 2**40


def _chunked(tensor: Tensor, for_tma: bool = False) -> Tensor:
    """The tensor itself, or else a zero-padded copy."""
    if is_chunked(tensor) and (not for_tma or suits_tma(tensor)):
        return tensor
    dim = tensor.shape[-1]
    padded = tensor.new_empty((*tensor.shape[:-1], dim + -dim % _CHUNK))
    padded[..., :dim] = tensor
    padded[..., dim:] = 0
    return padded


def chunked_problem(problem: Problem, for_tma: bool = False) -> Problem:
    q, k, v = (_chunked(x, for_tma) for x in problem[:3])
    return problem._replace(q=q, k=k, v=v)
