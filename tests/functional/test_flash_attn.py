"""flash-attn's functions, against their meanings written out one sequence at a time."""

import math
from functools import partial

import numpy
import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
from attnhead_ext import flash_attn, reference
from attnhead_ext._accuracy import measure_inference_errors
from attnhead_ext.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attnhead_ext.kernels import _workspace
from targets import (
    CUDA_TARGETS,
    LargestTensor,
    assert_accurate,
    assert_passed,
    on,
    one_dtype_per_kernel,
)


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
    appended = partial(flash_attn_with_kvcache, x, cache, cache, x, x, cache_seqlens=1)
    for call, message in (
        (lambda: flash_attn_func(x, x, x, window_size=(1.5, 2)), "pair of integers"),
        (lambda: flash_attn_func(x[0], x, x), r"must be \[batch, tokens, heads, dim\]"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(x), r"must be \[batch, tokens, 3, heads"),
        (lambda: flash_attn_varlen_func(*[x[0]] * 3, offsets, offsets, 2, 3), "max_seqlen_q is 2"),
        (lambda: appended(cache_batch_idx=torch.tensor([-1])), "holds -1"),
        (lambda: appended(cache_batch_idx=torch.tensor([1])), "holds 1"),
        (lambda: appended(block_table=torch.tensor([[-1]])), "holds -1"),
        (lambda: appended(cache_leftpad=torch.tensor([-1])), "cache_leftpad has"),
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
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not cache.any()


@pytest.mark.parametrize("form", [torch.tensor, numpy.array, lambda x: [*torch.tensor(x)], list])
def test_a_window_in_any_form(form):
    q = torch.randn(1, 9, 2, 4)
    expected = one_sequence(q[0], q[0], q[0], window=(3, 1))
    assert_close(flash_attn_func(q, q, q, window_size=form((3, 1)))[0], expected)
    assert_close(flash_attn_with_kvcache(q, q, q, window_size=form((3, 1)))[0], expected)


def test_a_side_as_long_as_the_keys_is_unbounded():
    q, k, offsets = (
        torch.randn(1, 20, 2, 4),
        torch.randn(1, 5, 2, 4),
        torch.tensor([[0, 20], [0, 5]]),
    )
    for right, ours in ((5, None), (4, (-1, 4))):
        window, expected = {"window_size": (-1, right)}, one_sequence(q[0], k[0], k[0], window=ours)
        assert_close(flash_attn_func(q, k, k, **window)[0], expected)
        assert_close(flash_attn_with_kvcache(q, k, k, **window)[0], expected)
        for most in (5, torch.tensor(5), None):
            assert_close(
                flash_attn_varlen_func(q[0], k[0], k[0], *offsets, 20, most, **window), expected
            )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("causal", [False, True])
def test_a_window_that_was_traced_on_few_tokens_holds_for_more(causal):
    class Model(torch.nn.Module):
        def forward(self, x):
            return flash_attn_func(x, x, x, causal=causal, window_size=(6, 6))

    few, more = torch.randn(1, 5, 2, 4), torch.randn(1, 30, 2, 4)
    program = torch.export.export(Model(), (few,), dynamic_shapes=({1: torch.export.Dim("n")},))
    for traced in (program.module(), torch.jit.trace(Model(), few)):
        assert_close(traced(more), Model()(more))


def test_a_window_that_covers_the_cache_leaves_the_queries_at_one_position():
    q, angles = torch.randn(1, 3, 2, 8), torch.randn(16, 2)

    def attend(**options):
        cache = torch.ones(2, 1, 16, 2, 8)
        return flash_attn_with_kvcache(q, *cache, q, q, angles.cos(), angles.sin(), 4, **options)

    assert_close(attend(window_size=(16, 16)), attend())
    assert not torch.allclose(attend(window_size=(15, 15)), attend())


@pytest.mark.parametrize("limit", [{"causal": True}, {"window_size": (-1, 0)}])
def test_under_a_causal_limit_the_lse_has_a_bias_that_grows_with_the_key(limit):
    q, k, slopes = torch.randn(2, 3, 2, 4), torch.randn(2, 7, 2, 4), torch.rand(2, 2)

    def expected(at, keys):
        count = len(own := k[at, keys])
        logits = torch.einsum("ihd,jhd->hij", q[at], own) / 2
        logits = logits + slopes[at, :, None, None] * torch.arange(count)
        return logits.where(torch.ones(3, count).tril(count - 3).bool(), -math.inf).logsumexp(-1)

    options = limit | {"alibi_slopes": slopes}
    _, lse, _ = flash_attn_func(q, k, k, return_attn_probs=True, **options)
    assert_close(lse[1], expected(1, slice(7)))
    offsets = torch.tensor([[0, 3, 6], [0, 7, 12]])
    packed = [x.flatten(0, 1) for x in (q, k, k)]
    _, lse, _ = flash_attn_varlen_func(*packed, *offsets, 3, 7, return_attn_probs=True, **options)
    assert_close(lse, torch.cat([expected(0, slice(7)), expected(1, slice(5))], 1))
    where = {"cache_seqlens": torch.tensor([7, 6]), "cache_leftpad": torch.tensor([0, 2])}
    _, lse = flash_attn_with_kvcache(q, k, k, return_softmax_lse=True, **where, **options)
    assert_close(lse[1], expected(1, slice(2, 6)))


def test_s_dmask_shows_the_weights_that_were_kept(target):
    """With an identity for V, the output is the pattern after dropout."""
    q, k = target.randn(2, 70, 2, 40), target.randn(2, 100, 1, 40)
    v = torch.eye(100, device=target.device)[:, None].expand(2, -1, -1, -1)
    options = {"dropout_p": 0.3, "causal": True, "return_attn_probs": True}
    out, lse, signed = flash_attn_func(q, k, v, **options)
    assert signed.shape == (2, 2, 128, 128)
    assert torch.equal(signed[..., :70, :100] > 0, out.transpose(1, 2) > 0)
    visible = torch.ones(70, 100, device=target.device).tril(30).bool()
    assert torch.equal(signed[1, 1] != 0, torch.nn.functional.pad(visible, (0, 28, 0, 58)))
    # The first block of keys is taken last, so its shift is the row's maximum.
    logits = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 40**0.5).where(visible, -math.inf)
    weights = signed[..., :70, :64].abs() * (logits.amax(-1) - lse).exp()[..., None]
    assert_close(weights, logits.softmax(-1)[..., :64])

    offsets = target.tensor([[0, 70, 90], [0, 100, 160]])
    out, _, signed = flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)), *offsets, 70, 100, **options
    )
    assert torch.equal(signed[1, :, :20, :100] > 0, out[70:90].transpose(0, 1) > 0)
    assert not signed[1, :, 20:].any()


def test_a_dropped_weight_that_rounds_to_zero_is_still_negative():
    q = 9 * torch.randn(1, 30, 1, 16).half()
    assert (flash_attn_func(q, q, q, 1.0, return_attn_probs=True)[2][..., :30, :30] < 0).all()


@one_dtype_per_kernel(torch.bfloat16)
@pytest.mark.parametrize("queries", [(1, 1, 1), (70, 0, 3)])
def test_packed_queries_over_blocks(target, dtype, queries):
    keys, slopes = (150, 9, 33), target.randn(3, 4).abs() / 9
    table = torch.randperm(30, device=target.device).view(3, 10).int()
    offsets = [target.tensor([0, *numpy.cumsum(x)], torch.int32) for x in (queries, keys)]
    q, (k, v) = (
        target.randn(sum(queries), 4, 16, dtype=dtype),
        target.randn(2, 30, 16, 2, 16, dtype=dtype),
    )
    for row, length in zip(table, keys, strict=True):
        for pages in (k, v):
            pages[row[length // 16], length % 16 :] = math.nan

    def ours(*inputs):
        options = {"alibi_slopes": slopes, "block_table": table, **THEIRS}
        return flash_attn_varlen_func(*inputs, *offsets, 70, 150, **options)

    def expected(q, *pages):
        return torch.cat(
            [
                one_sequence(
                    own,
                    *(x[table[at]].flatten(0, 1)[: keys[at]] for x in pages),
                    slopes[at],
                    **OURS,
                )
                for at, own in enumerate(q.split(queries))
            ]
        )

    assert_passed(measure_inference_errors(ours, expected, [q, k, v]))


def test_blocks_are_read_in_place_but_for_dropout_and_attached_models():
    q, pages, table = torch.randn(5, 2, 8), torch.randn(2, 16, 2, 8), torch.tensor([[1, 0] * 50])
    offsets = torch.tensor([[0, 5], [0, 30]])

    def attend(q, table=table, **options):
        return flash_attn_varlen_func(
            q, pages, pages, *offsets, 5, 30, block_table=table, **options
        )

    with LargestTensor() as largest:
        expected = attend(q)
    assert largest.size <= pages.numel()
    assert_close(attend(q, dropout_p=1e-9), expected)
    for options in ({}, {"dropout_p": 0.5}):
        with pytest.raises(ValueError, match="_table"):
            attend(q, table - 1, **options)

    class Model(torch.nn.Module):
        def forward(self, q):
            return attend(q)

    heads = ah.attach(model := Model(), q)
    with heads.ablate(["0.1"]):
        assert_close(model(q), expected * torch.tensor([[1], [0]]))


@one_dtype_per_kernel(torch.float16)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("entries", [None, [2, 0, 1]])
def test_memory_before_the_left_padding_is_never_read(target, dtype, queries, entries):
    starts, lengths = [5, 0, 131], [290, 80, 215]
    q, cache = (
        target.randn(3, queries, 4, 16, dtype=dtype),
        target.randn(2, 3, 301, 2, 16, dtype=dtype),
    )
    rows = [*zip(entries or range(3), starts, lengths, strict=True)]
    for entry, start, length in rows:
        cache[:, entry, :start] = cache[:, entry, length:] = math.nan
    where = {"cache_seqlens": lengths, "cache_leftpad": starts, "cache_batch_idx": entries}
    where = {name: x and target.tensor(x, torch.int32) for name, x in where.items()}

    def expected(q, k, v):
        return torch.stack(
            [
                one_sequence(own, k[entry, start:end], v[entry, start:end], causal=True)
                for own, (entry, start, end) in zip(q, rows, strict=True)
            ]
        )

    ours = partial(flash_attn_with_kvcache, causal=True, **where)
    assert_passed(measure_inference_errors(ours, expected, [q, *cache]))


@pytest.mark.parametrize("entries", [None, torch.tensor([1, 0])])
def test_an_attached_model_reads_nothing_before_the_left_padding(entries):
    q, cache = torch.randn(2, 1, 2, 4), torch.randn(2, 9, 2, 4)
    cache[:, :3] = math.nan

    class Model(torch.nn.Module):
        def forward(self, q):
            where = {"cache_leftpad": torch.tensor([3, 5]), "cache_batch_idx": entries}
            return flash_attn_with_kvcache(q, cache, cache, **where)

    expected, heads = Model()(q * torch.tensor([[0], [1]])), ah.attach(model := Model(), q)
    with heads.ablate("0.0", site="q"), heads.record("0.0") as recording:
        assert_close(model(q), expected)
    assert_close(recording.pattern("0.0")[1, -1], (torch.arange(9) >= 5) / 4)
