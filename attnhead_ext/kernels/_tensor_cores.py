"""Launching the fused CUDA kernels. They read rows in aligned chunks, so others are padded."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnhead_ext.kernels import _masks, _outputs
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.kernels._outputs import (
    Backward,
    Gradients,
    KeyStatistic,
    QueryStatistics,
    Results,
)
from attnhead_ext.kernels._workspace import new_workspace
from attnhead_ext.spec import Problem

_CHUNK_BYTES = 16  # of one copy

Forward = Callable[[Backend, Problem, Results], None]


def on_chunks(launch: Forward, for_tma: bool = False) -> Forward:
    """`launch`, for inputs of any layout."""

    def run(backend: Backend, problem: Problem, results: Results) -> None:
        chunked, value_dim = _chunked_problem(problem, for_tma), problem.v.shape[-1]
        if value_dim % _chunk(problem.v) == 0:
            return launch(backend, chunked, results)
        padded = _outputs.new_results(chunked, needs_lse=False, trains=False).out
        launch(backend, chunked, results._replace(out=padded))
        results.out.copy_(padded[..., :value_dim])

    return run


@on_chunks
def forward(backend: Backend, problem: Problem, results: Results) -> None:
    backend.kernels.attention(problem, _masks.summary(backend, problem), results, None)


def _hopper_forward(backend: Backend, problem: Problem, results: Results) -> None:
    assert backend.cuda is not None
    summary = _masks.summary(backend, problem)
    backend.cuda.hopper_attention(problem, summary, results, _tile_counter(problem))


hopper_forward = on_chunks(_hopper_forward, for_tma=True)


def backward(
    backend: Backend, problem: Problem, given: Backward, on_hopper: bool = False
) -> Gradients:
    cuda, chunked = backend.cuda, _chunked_problem(problem, for_tma=on_hopper)
    assert cuda is not None
    q, v = chunked.q, chunked.v
    workspace = new_workspace(backend, chunked, on_hopper)
    results = given.results._replace(out=_chunked(given.results.out))
    given = given._replace(results=results, grad_out=_chunked(given.grad_out, for_tma=on_hopper))
    padded, summary = _outputs.new_gradients(chunked), _masks.summary(backend, problem)
    if on_hopper:
        cuda.hopper_attention_backward(
            chunked, summary, given, padded, workspace, _tile_counter(problem)
        )
    else:
        cuda.attention_backward(chunked, summary, given, padded, workspace, None)
    if (q.shape, v.shape) == (problem.q.shape, problem.v.shape):
        return padded
    grads = _outputs.new_gradients(problem)
    for grad, source in zip(grads, padded, strict=True):
        grad.copy_(source[..., : grad.shape[-1]])
    return grads


def statistics(
    backend: Backend, problem: Problem, per_query: QueryStatistics, per_key: KeyStatistic | None
) -> None:
    one_split = None if per_key is None else per_key.values.unsqueeze(-2)
    takes_max, summary = per_key is not None and per_key.takes_max, _masks.summary(backend, problem)
    chunked = _chunked_problem(problem)
    backend.kernels.statistics(chunked, summary, per_query, one_split, takes_max, 1)


def _tile_counter(problem: Problem) -> Tensor:
    return problem.q.new_zeros((), dtype=torch.int32)


def _chunk(tensor: Tensor) -> int:
    return _CHUNK_BYTES // tensor.element_size()


def is_chunked(tensor: Tensor) -> bool:
    """Whether its rows are whole, aligned chunks."""
    *steps, along_row = tensor.stride()
    chunk = _chunk(tensor)
    aligned = tensor.data_ptr() % _CHUNK_BYTES == 0 and all(step % chunk == 0 for step in steps)
    return aligned and along_row == 1 and tensor.shape[-1] % chunk == 0


def suits_tma(tensor: Tensor) -> bool:
    """TMA cannot repeat a row, and its strides have 40 bits."""
    repeats_a_row = tensor.stride(-2) == 0 and tensor.shape[-2] > 1
    return not repeats_a_row and max(tensor.stride()) * tensor.element_size() < 2**40


def _chunked(tensor: Tensor, for_tma: bool = False) -> Tensor:
    """The tensor itself, or else a zero-padded copy."""
    if is_chunked(tensor) and (not for_tma or suits_tma(tensor)):
        return tensor
    dim = tensor.shape[-1]
    padded = tensor.new_empty((*tensor.shape[:-1], dim + -dim % _chunk(tensor)))
    padded[..., :dim] = tensor
    padded[..., dim:] = 0
    return padded


def _chunked_problem(problem: Problem, for_tma: bool = False) -> Problem:
    q, k, v = (_chunked(x, for_tma) for x in (problem.q, problem.k, problem.v))
    return problem._replace(q=q, k=k, v=v)
