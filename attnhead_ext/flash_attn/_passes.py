"""flash-attn's forward and backward passes by themselves, which ring attention is built from.

Backward may be given the output and the lse over more keys than its own, and then gives those
keys' part of the gradients.
"""

import math

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.flash_attn._arguments import alibi_offsets, flash_lse
from attnhead_ext.flash_attn._dropout_mask import signed_weights
from attnhead_ext.flash_attn._problems import FlashOptions, Packing, attend, of_batch, of_packed

Forward = tuple[Tensor, Tensor, Tensor, Tensor]  # out, softmax_lse, S_dmask and rng_state


@torch.no_grad()
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Forward:
    window = window_size_left, window_size_right
    options = FlashOptions(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    return _forward(of_batch(q, k, v, options), return_softmax)


@torch.no_grad()
def varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Forward:
    """Tokens in no sequence get zeros, whatever `zero_tensors` is."""
    if leftpad_k is not None or seqused_k is not None:
        raise NotImplementedError(
            "leftpad_k and seqused_k are not taken. flash_attn_with_kvcache has both"
        )
    window = window_size_left, window_size_right
    options = FlashOptions(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    sides = Packing("q", cu_seqlens_q, max_seqlen_q), Packing("k", cu_seqlens_k, max_seqlen_k)
    problem = of_packed(q, k, v, *sides, options, block_table)
    return _forward(problem, return_softmax, *sides)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv, and returns each row's dO . O."""
    window = window_size_left, window_size_right
    options = FlashOptions(0.0, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    problem = of_batch(q, k, v, options)
    return _backward(
        _with_dropout(problem, dropout_p, rng_state), dout, out, softmax_lse, (dq, dk, dv)
    )


def varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = window_size_left, window_size_right
    options = FlashOptions(0.0, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    sides = Packing("q", cu_seqlens_q, max_seqlen_q), Packing("k", cu_seqlens_k, max_seqlen_k)
    problem = of_packed(q, k, v, *sides, options, None)
    return _backward(
        _with_dropout(problem, dropout_p, rng_state), dout, out, softmax_lse, (dq, dk, dv)
    )


def _forward(problem: spec.Problem, return_softmax: bool, *packings: Packing) -> Forward:
    out, lse = attend(problem, True)
    weights = signed_weights(problem, packings) if return_softmax else out.new_empty(0)
    state = out.new_zeros(2, dtype=torch.long) if problem.seeds is None else problem.seeds
    return out, flash_lse(problem, lse), weights, state


def _with_dropout(problem: spec.Problem, dropout_p: float, seeds: Tensor | None) -> spec.Problem:
    if not (dropout_p := spec.checked_rate("dropout_p", dropout_p)):
        return problem
    sequences = len(problem.q if problem.query_spans is None else problem.query_spans)
    if seeds is None or seeds.shape != (sequences, problem.q.shape[-3]):
        raise ValueError("with dropout, rng_state must be what the forward pass returned")
    return problem._replace(dropout_p=dropout_p, seeds=seeds)


def _backward(
    problem: spec.Problem,
    grad_out: Tensor,
    whole_out: Tensor,
    whole_lse: Tensor,
    targets: tuple[Tensor | None, ...],
) -> Tensor:
    """These keys have the share exp(lse - whole lse) of a row, and add that times their output."""
    if problem.q.shape[:-1] != whole_lse.shape:
        raise ValueError(
            f"softmax_lse has shape {list(whole_lse.shape)}, and must have "
            f"{list(problem.q.shape[:-1])}"
        )
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in problem[:3])
        out, lse = autograd.attend(problem._replace(q=q, k=k, v=v), True)
    assert lse is not None
    with torch.no_grad():
        wide = grad_out.transpose(-3, -2).to(lse.dtype)
        dots = (wide * whole_out.transpose(-3, -2)).sum(-1)
        share = (lse + alibi_offsets(problem) - whole_lse).exp().masked_fill(lse == -math.inf, 0)
        grad_lse = share * (wide * (out.to(lse.dtype) - whole_out.transpose(-3, -2))).sum(-1)
        grads = torch.autograd.grad(
            (out, lse), (q, k, v), ((share[..., None] * wide).to(out.dtype), grad_lse)
        )
        for target, grad in zip(targets, grads, strict=True):
            if target is not None:
                target.copy_(grad.transpose(-3, -2))
    return dots.contiguous()
