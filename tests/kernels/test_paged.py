"""Attention over pages."""

import pytest
import torch

import attnhead_ext as ah
from pages import assert_paged_accurate, scatter
from targets import (
    CPU_TARGETS,
    CUDA_TARGETS,
    EVERY_TARGET,
    TARGETS,
    cpu_threads,
    each_dtype,
    on,
    one_dtype_per_kernel,
)

SHARED, OWN = [0, 3, 200], [[0, 131], [64, 1], [200, 17]]
each_layout = pytest.mark.parametrize("lengths", [SHARED, OWN], ids=["shared", "own"])
each_storage = pytest.mark.parametrize("int8", [False, True], ids=["plain", "int8"])


def without_hopper(targets):
    """It has no kernel of its own for pages."""
    return on([x for x in targets if getattr(x, "values", [x])[0].kernel != "sm90"])


def paged(target, queries, lengths, dtype, dim=16, *, page_size=16, int8=False, **sizes):
    sizes = {"heads": (4, 2), "batch": [len(lengths)]} | sizes
    q, k, v = target.qkv(queries, torch.tensor(lengths).max().item(), dim, dtype, **sizes)
    return q, scatter(k, v, lengths, page_size, int8)


@without_hopper(TARGETS)
@each_dtype()
@each_layout
@each_storage
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (5, True), (70, True), (20, False)])
def test_one_query_and_a_chunk(target, dtype, lengths, int8, queries, causal):
    assert_paged_accurate(*paged(target, queries, lengths, dtype, int8=int8), causal=causal)


@without_hopper(EVERY_TARGET)
@one_dtype_per_kernel(torch.bfloat16)
@each_storage
@pytest.mark.parametrize("queries", [1, 11])
@pytest.mark.parametrize(
    ("dim", "value_dim", "page_size"),
    [(1, 3, 16), (59, 24, 48), (64, 64, 32), (80, 128, 256), (256, 256, 80), (512, 16, 16)],
)
def test_any_dim_and_page_size(target, dtype, int8, queries, dim, value_dim, page_size):
    sizes = {"value_dim": value_dim, "page_size": page_size, "heads": (6, 2)}
    inputs = paged(target, queries, [[530, 99]], dtype, dim, int8=int8, **sizes)
    assert_paged_accurate(*inputs, causal=True)


@without_hopper(TARGETS)
@one_dtype_per_kernel(torch.float16)
@each_storage
@pytest.mark.parametrize("queries", [2, 40])
def test_every_option(target, dtype, int8, queries):
    inputs = paged(target, queries, OWN, dtype, int8=int8)
    per_head = {"alibi_slopes": target.randn(4).abs() / 9, "sinks": target.randn(4)}
    windows = target.tensor([[-1, -1], [5, 0], [70, 3], [0, 0]])
    assert_paged_accurate(*inputs, window=windows, keep_first=3, softcap=4.0, scale=0.4, **per_head)
    assert_paged_accurate(*inputs, window=(33, -1), causal=True)


@on(CPU_TARGETS)
@each_storage
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 9])
@pytest.mark.parametrize("threads", [1, 3])
def test_any_group_on_any_number_of_threads(target, int8, group, threads):
    inputs = paged(target, 1, [1100], torch.float32, 64, int8=int8, heads=(group, 1))
    with cpu_threads(threads):
        assert_paged_accurate(*inputs)


def tokens_before_heads(pages):
    return pages.transpose(1, 2).contiguous().transpose(1, 2)


def pages_last(pages):
    return pages.movedim(0, -1).contiguous().movedim(-1, 0)


def unaligned(pages):
    return torch.cat([pages, pages], -1)[..., 1 : pages.shape[-1] + 1].copy_(pages)


@without_hopper(TARGETS)
@each_storage
@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.parametrize("layout", [tokens_before_heads, pages_last, unaligned])
def test_pages_of_any_strides_are_read_in_place(target, int8, queries, layout):
    q, inputs = paged(target, queries, SHARED, torch.float32, int8=int8)
    for name in inputs.arguments.keys() - {"page_table", "kv_lengths"}:
        inputs.arguments[name] = layout(inputs.arguments[name])
    inputs.arguments["page_table"] = inputs.arguments["page_table"].int().T.contiguous().T
    assert_paged_accurate(q, inputs, causal=True)
    allocated, new_empty = [], torch.Tensor.new_empty

    def noted(*arguments, **options):
        allocated.append(new_empty(*arguments, **options))
        return allocated[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", noted)
        ah.attention_paged(q, **inputs.arguments)
    assert all(x.numel() < inputs.arguments["k_pages"].numel() / 4 for x in allocated)


def test_sequences_may_share_pages(target):
    q, inputs = paged(target, 1, [50], torch.float32)
    given = inputs.arguments | {"kv_lengths": target.tensor([50, 20])}
    given["page_table"] = given["page_table"].expand(2, -1)
    out = ah.attention_paged(q.expand(2, -1, -1, -1), **given)
    for row, length in enumerate([50, 20]):
        expected = ah.reference.attention(q, inputs.k[:, :, :length], inputs.v[:, :, :length])
        torch.testing.assert_close(out[[row]], expected)


@pytest.mark.parametrize(
    ("batch", "queries", "pages", "most"), [(0, 1, 2, 2), (2, 0, 2, 2), (2, 1, 0, 2), (2, 9, 2, 0)]
)
def test_empty_sizes(target, batch, queries, pages, most):
    q, pool = target.randn(batch, 2, queries, 16), target.randn(pages, 1, 16, 16)
    table = torch.zeros(batch, most, dtype=torch.int32, device=target.device)
    out = ah.attention_paged(q, pool, pool, table, table.new_zeros(batch))
    assert torch.equal(out, torch.zeros_like(q))


OUT_OF_RANGE = [("page_table", -1), ("page_table", 10**6), ("page_table", 2**40)]
OUT_OF_RANGE += [("kv_lengths", -1), ("kv_lengths", 10**6), ("kv_lengths", 2**32 + 1)]


def spoiled(target, queries, lengths, name, value, dtype=torch.float32, int8=False):
    q, inputs = paged(target, queries, lengths, dtype, int8=int8)
    wrong = inputs.arguments[name]
    wrong[(-1,) * inputs.arguments["kv_lengths"].ndim + (1,) * (name == "page_table")] = value
    return q, inputs.arguments


@on(CPU_TARGETS[:1])
@each_layout
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("name", "value"), OUT_OF_RANGE)
def test_the_cpu_refuses_numbers_out_of_range(target, lengths, queries, name, value):
    q, given = spoiled(target, queries, lengths, name, value)
    with pytest.raises(ValueError, match=f"{name} holds {value}, and must be from 0 to"):
        ah.attention_paged(q, **given)


@without_hopper(CUDA_TARGETS)
@each_dtype([torch.float16, torch.float64])
@each_storage
@pytest.mark.parametrize(("name", "value"), OUT_OF_RANGE)
def test_a_gpu_stays_in_bounds_and_the_other_sequences_right(target, dtype, int8, name, value):
    """The emulator stops at any read outside a tensor."""
    torch.manual_seed(0)
    q, clean = paged(target, 2, OWN, dtype, int8=int8)
    torch.manual_seed(0)
    _, given = spoiled(target, 2, OWN, name, value, dtype, int8)
    found, expected = (ah.attention_paged(q, **x) for x in (given, clean.arguments))
    assert torch.equal(found[:-1], expected[:-1])
