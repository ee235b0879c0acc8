"""Fused attention: its arguments, its autograd Function, and the choice of kernels."""

from typing import Any

import torch
from torch import Tensor

from attnhead_ext.ops import _arguments, _blockwise, _fused
from attnhead_ext.ops._backend import MAX_HEAD_DIM, Backend
from attnhead_ext.ops._library import BackwardKernel, Kernel, define_operator
from attnhead_ext.ops._problem import Gradients, Problem


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Returns `softmax(mask(q @ k.mT * scale)) @ v`, in memory linear in tokens.

    Args:
        q: [..., heads, queries, dim].
        k: [..., kv heads, keys, dim]. The KV heads divide the heads.
        v: [..., kv heads, keys, value dim].
        mask: broadcasts to [..., heads, queries, keys]. A boolean mask means True = attend, and a
            float mask is added to the scaled scores. A query that sees no key gives zeros.
        causal: query i sees the keys up to i + keys - queries.
        scale: defaults to 1 / sqrt(dim).
        dropout_p: must be 0.
    """
    queries, keys, values = _arguments.prepare_inputs(("q", q), ("k", k), ("v", v))
    diagonal = _arguments.diagonal_for(causal, queries.shape[-2], keys.shape[-2])
    out = attend(("q", "k", "v", "mask"), queries, keys, values, mask, diagonal, scale, dropout_p)
    return _arguments.shaped_like_inputs(out, q, k, v)


def attend(
    names: tuple[str, str, str, str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    diagonal: int,
    scale: float | None,
    dropout_p: float,
) -> Tensor:
    """Attention on what `prepare_inputs` returned. Errors call the four tensors by `names`."""
    q_name, k_name, v_name, mask_name = names
    _arguments.require_grouped_heads((k_name, k), (q_name, q))
    _arguments.require_same_size("dims", k_name, k.shape[-1], q_name, q.shape[-1])
    _arguments.require_same_size("heads", v_name, v.shape[-3], k_name, k.shape[-3])
    _arguments.require_same_size("tokens", v_name, v.shape[-2], k_name, k.shape[-2])
    for name, dim in ((q_name, q.shape[-1]), (v_name, v.shape[-1])):
        if dim > MAX_HEAD_DIM:
            raise ValueError(f"{name} has a head dim of {dim}, and the limit is {MAX_HEAD_DIM}")
    _arguments.require_no_dropout(dropout_p)
    scale = _arguments.resolve_scale(scale, q.shape[-1])
    mask = _arguments.prepare_mask(mask_name, mask, (q_name, q), k.shape[-2], follow_autocast=True)
    out: Tensor = _Attention.call(q, k, v, mask, scale, diagonal)[0]
    return out


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    return problem.new_out(), problem.new_row_state()


def _run(backend: Backend, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    if problem.has_no_queries():
        return _allocate(*arguments)
    if backend.cuda is None:
        return _fused.forward(backend, problem)
    if _fused.fits_tensor_cores(backend, problem):
        return _fused.forward_on_tensor_cores(backend, problem)
    return _blockwise.forward(backend, problem)


def _allocate_backward(grad: Tensor, out: Tensor, row_state: Tensor, *arguments: Any) -> Gradients:
    return Problem(*arguments).new_gradients()


def _run_backward(
    backend: Backend, grad: Tensor, out: Tensor, row_state: Tensor, *arguments: Any
) -> Gradients:
    problem = Problem(*arguments)
    if problem.has_no_queries():
        return problem.rounded(problem.zeroed_sums())
    if backend.cuda is None:
        return _fused.backward_on_cpu(backend, problem, out, row_state, grad)
    # The tensor-core kernel adds to dQ in whatever order its blocks run.
    ordered = torch.are_deterministic_algorithms_enabled()
    if _fused.fits_tensor_cores(backend, problem) and not ordered:
        return _fused.backward_on_tensor_cores(backend, problem, out, row_state, grad)
    return _blockwise.backward(backend, problem, grad)


_PROBLEM = "Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, SymInt diagonal"
_attention = define_operator(f"_attention({_PROBLEM}) -> (Tensor, Tensor)", _run, _allocate)
_attention_backward = define_operator(
    f"_attention_backward(Tensor grad, Tensor out, Tensor row_state, {_PROBLEM})"
    " -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _allocate_backward,
)


class _Attention(Kernel):
    """Takes the fields of a Problem, and returns (out, row_state)."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _attention(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.scale, ctx.diagonal = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = _AttentionBackward.apply(grad, *ctx.saved_tensors, ctx.scale, ctx.diagonal)
        return *grads, None, None, None


class _AttentionBackward(BackwardKernel):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _attention_backward(*arguments)
