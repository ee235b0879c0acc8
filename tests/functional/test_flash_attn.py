"""flash-attn's functions, against their meanings written out one sequence at a time."""

import math

import pytest
import torch
from torch.testing import assert_close

from attnhead_ext import flash_attn, reference
from attnhead_ext.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attnhead_ext.kernels import _workspace
from targets import CUDA_TARGETS, assert_accurate, on, one_dtype_per_kernel


def one_sequence(q, k, v, slopes=None, **options):
    """[tokens, heads, dim]"""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return reference.attention(q, k, v, alibi_slopes=slopes, **options).transpose(0, 1)


THEIRS = {"softmax_scale": 0.3, "causal": True, "window_size": (20, 5), "softcap": 3.0}
OURS = {"scale": 0.3, "causal": True, "window": (20, 0), "softcap": 3.0}


@one_dtype_per_kernel(torch.float16)
def test_batches_and_packed_sequences_with_slopes_of_their_own(target, dtype):
    slopes = target.randn(2, 4).abs() / 5
    inputs = [
        target.randn(2, n, heads, 16, dtype=dtype) for n, heads in ((30, 4), (45, 2), (45, 2))
    ]

    def expected(*inputs):
        return torch.stack(
            [one_sequence(*own, **OURS) for own in zip(*inputs, slopes, strict=True)]
        )

    def packed(q, k, v):
        offsets = (target.tensor([0, n, 2 * n], torch.int32) for n in (30, 45))
        flat = (x.flatten(0, 1) for x in (q, k, v))
        return flash_attn_varlen_func(
            *flat, *offsets, 30, 45, alibi_slopes=slopes, **THEIRS
        ).view_as(q)

    assert_accurate(lambda *x: flash_attn_func(*x, alibi_slopes=slopes, **THEIRS), expected, inputs)
    assert_accurate(packed, expected, inputs)


def test_the_stacked_forms():
    qkv, offsets, options = (
        torch.randn(1, 9, 3, 2, 4),
        torch.tensor([0, 9]),
        (0.0, 0.3, True, (2, 0), 3.0, torch.ones(2)),
    )
    (q, k, v), kv = qkv.unbind(2), qkv[:, :, 1:]
    expected = flash_attn_func(q, k, v, *options)
    assert expected.is_contiguous()
    assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, *options), expected)
    assert_close(flash_attn.flash_attn_kvpacked_func(q, kv, *options), expected)
    assert_close(
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 9, *options), expected[0]
    )
    found = flash_attn.flash_attn_varlen_kvpacked_func(
        q[0], kv[0], offsets, offsets, 9, 9, *options
    )
    assert_close(found, expected[0])


def test_lse_has_heads_first_and_is_infinite_without_keys():
    q, k = torch.randn(1, 5, 2, 4), torch.randn(1, 3, 2, 4)
    out, lse, _ = flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert not out[:, :2].any()
    assert (lse[..., :2] == math.inf).all()
    assert_close(lse[0, :, 2], (q[0, 2] * k[0, 0]).sum(-1) / 2)
    offsets = torch.tensor([0, 5]), torch.tensor([0, 3])
    assert_close(
        flash_attn_varlen_func(
            q[0], k[0], k[0], *offsets, 5, 3, causal=True, return_attn_probs=True
        )[1],
        lse[0],
    )


@on(CUDA_TARGETS)
def test_deterministic_reaches_backward(target, monkeypatch):
    made, new = [], _workspace.Workspace
    monkeypatch.setattr(
        _workspace, "Workspace", lambda *x: made.append(new(*x).key_splits) or new(*x)
    )
    q = target.randn(1, 200, 1, 16, dtype=torch.float16).requires_grad_()
    for deterministic in (False, True):
        flash_attn_func(q, q, q, deterministic=deterministic).sum().backward()
    assert [key_splits > 0 for key_splits in made] == [False, True]


def rotated(x, positions, angles, interleaved):
    """As complex numbers. Only the first 4 dims turn."""
    order = [0, 1, 2, 3] if interleaved else [0, 2, 1, 3]
    pairs = torch.view_as_complex(x[..., order].unflatten(-1, (2, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.exp(1j * angles[positions, None])).flatten(-2)
    return torch.cat([turned[..., order], x[..., 4:]], -1)


@pytest.mark.parametrize(
    ("storage", "size"),
    [("plain", 48), ("entries", 48), ("entries", 41), ("blocks", 48), ("left padding", 48)],
)
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_appending_with_rotary_positions(target, storage, size, causal, interleaved):
    q, k, v = (target.randn(2, 3, heads, 8) for heads in (4, 2, 2))
    lengths, angles, slopes = [15, 30], target.randn(48, 2), target.randn(2, 4).abs()
    whole = target.randn(2, 3, size, 2, 8)  # K and V of three entries
    entries, starts = (
        [2, 0] if storage == "entries" else [0, 1],
        [4, 9] if storage == "left padding" else [0, 0],
    )
    cache, order = whole.clone(), torch.randperm(9).to(target.device)
    if storage == "blocks":
        cache = whole.view(2, 9, 16, 2, 8)[:, order]
    where = {
        "entries": {"cache_batch_idx": target.tensor(entries)},
        "blocks": {"block_table": order.argsort().view(3, 3)[:2].int()},
        "left padding": {"cache_leftpad": target.tensor(starts)},
    }.get(storage, {})
    found = flash_attn_with_kvcache(
        q, *cache, k, v, angles.cos(), angles.sin(), target.tensor(lengths, torch.int32),
        causal=causal, rotary_interleaved=interleaved, alibi_slopes=slopes, **where,
    )  # fmt: skip

    for at, (entry, start, length) in enumerate(zip(entries, starts, lengths, strict=True)):
        new = list(range(length, length + 3))
        whole[0, entry, new], whole[1, entry, new] = rotated(k[at], new, angles, interleaved), v[at]
        own_q = rotated(q[at], new if causal else [length] * 3, angles, interleaved)
        expected = one_sequence(
            own_q, *whole[:, entry, start : length + 3], slopes[at], causal=causal
        )
        assert_close(found[at], expected)
    assert_close(cache[:, order.argsort()].view_as(whole) if storage == "blocks" else cache, whole)


def test_a_cache_without_new_tokens():
    q, cache = torch.randn(2, 1, 2, 4), torch.randn(2, 9, 2, 4)
    assert_close(flash_attn_with_kvcache(q, cache, cache), flash_attn_func(q, cache, cache))
    out, lse = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=5, return_softmax_lse=True)
    assert_close(
        (out, lse), flash_attn_func(q, cache[:, :5], cache[:, :5], return_attn_probs=True)[:2]
    )


def test_what_is_not_honoured_raises_and_writes_nothing():
    x, cache, offsets = torch.ones(1, 3, 2, 4), torch.zeros(1, 16, 2, 4), torch.tensor([0, 3])
    for call, message in (
        (lambda: flash_attn_func(x, x, x, 0.1, return_attn_probs=True), "S_dmask"),
        (lambda: flash_attn_func(x[0], x, x), r"must be \[batch, tokens, heads, dim\]"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(x), r"must be \[batch, tokens, 3, heads"),
        (lambda: flash_attn_varlen_func(*[x[0]] * 3, offsets, offsets, 2, 3), "max_seqlen_q is 2"),
        (
            lambda: flash_attn_varlen_func(
                *[x[0]] * 3, offsets, offsets, 3, 3, block_table=offsets
            ),
            "block_table",
        ),
        (lambda: flash_attn_with_kvcache(x, cache, cache, x, x), "with cache_seqlens"),
        (
            lambda: flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=14),
            "fit the cache's 16",
        ),
        (
            lambda: flash_attn_with_kvcache(x, cache, cache, x, x.half(), cache_seqlens=1),
            "v is torch.float16",
        ),
        (
            lambda: flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=1, alibi_slopes=x),
            "alibi_slopes",
        ),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=message):
            call()
    assert not cache.any()
