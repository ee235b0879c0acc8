"""Attention on the fused kernels: the CPU's for every dtype, and the tensor cores' for 16 bits."""

import torch
from torch import Tensor

from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._problem import Gradients, Problem

_CHUNK = 8  # the 16-bit elements in one 16-byte copy


def fits_tensor_cores(backend: Backend, problem: Problem) -> bool:
    return (
        backend.cuda is not None
        and problem.q.element_size() == 2
        and max(problem.q.shape[-1], problem.v.shape[-1]) <= backend.cuda.max_fused_dim
        and backend.cuda.has_tensor_cores()
    )


def forward(backend: Backend, problem: Problem) -> tuple[Tensor, Tensor]:
    out, row_state = problem.new_out(), problem.new_row_state()
    capsules = backend.capsules(*problem[:4], out, row_state)
    backend.kernels.attention(capsules, problem.scale, problem.diagonal)
    return out, row_state


def forward_on_tensor_cores(backend: Backend, problem: Problem) -> tuple[Tensor, Tensor]:
    out, row_state = forward(backend, _chunked_problem(problem))
    return _unpadded(out, like=problem.v), row_state


def backward_on_cpu(
    backend: Backend, problem: Problem, out: Tensor, row_state: Tensor, grad: Tensor
) -> Gradients:
    sums = problem.new_gradients(problem.arithmetic)
    _backward(backend, problem, (out, row_state), (grad, *sums, None))
    return problem.rounded(sums)


def backward_on_tensor_cores(
    backend: Backend, problem: Problem, out: Tensor, row_state: Tensor, grad: Tensor
) -> Gradients:
    assert backend.cuda is not None
    chunked = _chunked_problem(problem)
    q, v = chunked.q, chunked.v
    per_head = backend.cuda.workspace_shape(q.shape[-2], q.shape[-1], v.shape[-1])
    workspace = q.new_zeros((*q.shape[:-2], *per_head), dtype=torch.float32)
    grads = chunked.new_gradients()
    _backward(backend, chunked, (_chunked(out), row_state), (_chunked(grad), *grads, workspace))
    grad_q, grad_k, grad_v = map(_unpadded, grads, problem[:3])
    return grad_q, grad_k, grad_v


def _backward(
    backend: Backend,
    problem: Problem,
    saved: tuple[Tensor, Tensor],
    grads_and_workspace: tuple[Tensor | None, ...],
) -> None:
    backend.kernels.attention_backward(
        backend.capsules(*problem[:4], *saved),
        backend.capsules(*grads_and_workspace),
        problem.scale,
        problem.diagonal,
    )


def _chunked(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are whole, aligned chunks. Otherwise a zero-padded copy."""
    dim = tensor.shape[-1]
    aligned = tensor.data_ptr() % 16 == 0 and all(s % _CHUNK == 0 for s in tensor.stride()[:-1])
    if aligned and tensor.stride(-1) == 1 and dim % _CHUNK == 0:
        return tensor
    padded = tensor.new_empty((*tensor.shape[:-1], dim + -dim % _CHUNK))
    padded[..., :dim] = tensor
    padded[..., dim:] = 0
    return padded


def _chunked_problem(problem: Problem) -> Problem:
    return problem._replace(q=_chunked(problem.q), k=_chunked(problem.k), v=_chunked(problem.v))


def _unpadded(tensor: Tensor, like: Tensor) -> Tensor:
    dim = like.shape[-1]
    return tensor if tensor.shape[-1] == dim else tensor.narrow_copy(-1, 0, dim)
