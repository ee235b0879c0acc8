"""The functions for training: on batches or packed sequences, with Q, K and V apart or stacked."""

from typing import Any

from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.autograd import attend, is_free_to_read
from attnhead_ext.flash_attn._arguments import flash_lse, heads_first, options_of, with_slopes
from attnhead_ext.functional import describe_call, describe_packed, observed


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k, v and the result are [batch, tokens, heads, dim]."""
    q, k, v = heads_first(q=q, k=k, v=v)
    options = options_of(softmax_scale, causal, window_size, softcap)
    problem = describe_call(q, k, v, None, dropout_p=dropout_p, **options)._replace(
        tokens_first=True
    )
    return _attend(
        with_slopes(problem, alibi_slopes, len(problem.q)), deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k, v and the result are [tokens, heads, dim]."""
    if block_table is not None:
        raise NotImplementedError("only flash_attn_with_kvcache takes a block_table")
    options = options_of(softmax_scale, causal, window_size, softcap)
    problem = describe_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=dropout_p, **options)
    for side, offsets, most in (
        ("q", cu_seqlens_q, max_seqlen_q),
        ("k", cu_seqlens_k, max_seqlen_k),
    ):
        if most is not None and is_free_to_read(offsets) and (offsets.diff() > most).any():
            raise ValueError(
                f"max_seqlen_{side} is {most}, but a sequence has {int(offsets.diff().max())}"
            )
    return _attend(
        with_slopes(problem, alibi_slopes, len(cu_seqlens_q) - 1), deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim]."""
    q, k, v = _unstacked("qkv", qkv, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [batch, tokens, 2, heads, dim]."""
    k, v = _unstacked("kv", kv, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, dim]."""
    q, k, v = _unstacked("qkv", qkv, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        *options,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [tokens, 2, heads, dim]."""
    k, v = _unstacked("kv", kv, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *options,
        deterministic,
        return_attn_probs,
    )


def _unstacked(name: str, stacked: Tensor, dims: int) -> tuple[Tensor, ...]:
    """Its name has a letter for each part."""
    spec.require_tensor(name, stacked)
    if stacked.ndim != dims or stacked.shape[-3] != len(name):
        wanted = f"[{'batch, ' * (dims - 4)}tokens, {len(name)}, heads, dim]"
        raise ValueError(f"{name} has shape {list(stacked.shape)}, and must be {wanted}")
    return stacked.unbind(-3)


def _attend(problem: spec.Problem, deterministic: bool, return_attn_probs: bool) -> Any:
    if return_attn_probs and problem.dropout_p > 0:
        raise NotImplementedError(
            "return_attn_probs cannot give flash-attn's S_dmask for dropout. attention_pattern "
            "gives the weights"
        )
    problem = problem._replace(deterministic=bool(deterministic))
    out, lse = attend(problem, bool(return_attn_probs))
    out = observed(problem, out).transpose(-3, -2)
    return (out, flash_lse(lse), out.new_empty(0)) if return_attn_probs else out
