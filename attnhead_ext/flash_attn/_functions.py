"""The functions for training: on batches or packed sequences, with Q, K and V apart or stacked."""

from typing import Any

from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.flash_attn._arguments import WindowSize, flash_lse
from attnhead_ext.flash_attn._dropout_mask import signed_weights
from attnhead_ext.flash_attn._problems import FlashOptions, Packing, attend, of_batch, of_packed


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k, v and the result are [batch, tokens, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _results(of_batch(q, k, v, FlashOptions(*options, return_attn_probs)), return_attn_probs)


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
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k, v and the result are [tokens, heads, dim].

    With a `block_table`, k and v are [blocks, size, heads, dim], and there is no gradient.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    queries, keys = (
        Packing("q", cu_seqlens_q, max_seqlen_q),
        Packing("k", cu_seqlens_k, max_seqlen_k),
    )
    problem = of_packed(
        q, k, v, queries, keys, FlashOptions(*options, return_attn_probs), block_table
    )
    return _results(problem, return_attn_probs, queries, keys)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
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
    window_size: WindowSize = (-1, -1),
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
    window_size: WindowSize = (-1, -1),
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
    window_size: WindowSize = (-1, -1),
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


def _results(problem: spec.Problem, return_attn_probs: bool, *packings: Packing) -> Any:
    out, lse = attend(problem, bool(return_attn_probs))
    if not return_attn_probs:
        return out
    return out, flash_lse(problem, lse), signed_weights(problem, packings)
