"""The work that windows, masks, lengths and decoding save, in the emulator's counts."""

from functools import cache, partial

import pytest
import torch

import attnhead_ext as ah
import emulator
import pages
from attnhead_ext._accuracy import value_and_gradients
from machine_code import short_name

pytestmark = pytest.mark.emulated


@pytest.fixture(params=[80, 90], ids=["sm80", "sm90"])
def tensor_work(request):
    """Counts the tensor-core operations of the fused forward kernel, and of the backward one."""

    def count(attend, shape):
        *inputs, grad = torch.randn(4, *shape, dtype=torch.bfloat16)
        gpu = emulator.emulating(request.param, kernel=f"sm{request.param}")
        with gpu, emulator.counting() as launches:
            value_and_gradients(attend, inputs, grad)
        return torch.tensor(
            [x.tensor_core_operations for x in launches if x.tensor_core_operations]
        )

    return count


def full_work(tokens):
    return torch.tensor([4, 10]) * tokens**2 * 64


@cache
def eight_documents(tokens):
    return torch.block_diag(*[torch.ones(tokens // 8, tokens // 8, dtype=torch.bool)] * 8)


def test_a_window_of_256_keys_over_8192_tokens(tensor_work):
    """Causal does no less than half of the full work."""
    work = tensor_work(partial(ah.attention, window=(255, 0)), (8192, 64))
    assert (work <= 0.12 * full_work(8192) / 2).all()


@pytest.mark.parametrize("kind", ["boolean", "bias"])
def test_a_mask_of_8_documents(tensor_work, kind):
    mask = eight_documents(2048) if kind == "boolean" else eight_documents(2048).float().log()
    work = tensor_work(partial(ah.attention, mask=mask), (2048, 64))
    assert torch.equal(work, full_work(2048) // 8)


def test_8_packed_sequences(tensor_work):
    offsets = torch.arange(9) * 384
    attend = partial(ah.attention_packed, q_offsets=offsets, kv_offsets=offsets)
    assert torch.equal(tensor_work(attend, (3072, 1, 64)), full_work(3072) // 8)


@pytest.mark.parametrize(
    "options", [{"mask": torch.arange(1536) < 384}, {"kv_lengths": torch.tensor(384)}], ids=str
)
def test_a_quarter_of_the_keys(tensor_work, options):
    work = tensor_work(partial(ah.attention, **options), (1536, 64))
    assert torch.equal(work, full_work(1536) // 4)


def test_the_staged_kernels_skip_hidden_cells_too():
    inputs = torch.randn(3, 1024, 264, dtype=torch.bfloat16)
    with emulator.emulating(80), emulator.counting() as launches:
        ah.attention(inputs[0][:, :64], inputs[1][:, :64], inputs[2], eight_documents(1024))
    assert sum(x.tensor_core_operations for x in launches) == 2 * 1024**2 * (64 + 320) // 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_decoding_splits_the_keys_and_reads_the_used_cache_once(dtype):
    q, (k, v) = torch.randn(8, 1, 128, dtype=dtype), torch.randn(2, 1, 8192, 128, dtype=dtype)
    with emulator.emulating(80), emulator.counting() as launches:
        ah.attention(q, k, v, kv_lengths=torch.tensor(2048))
    readers = [x for x in launches if short_name(x.kernel) in ("decode", "product")]
    assert all(launch.blocks >= 16 for launch in readers)
    used = 2 * 2048 * 128 * dtype.itemsize
    # The rest is the queries and the splits' sums, and on the staged kernels the scores.
    assert used < sum(launch.global_bytes for launch in readers) < 2 * used


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("int8", [False, True], ids=["plain", "int8"])
def test_each_used_byte_of_the_pages_is_read_once(dtype, int8):
    q, (k, v) = torch.randn(1, 8, 1, 128, dtype=dtype), torch.randn(2, 1, 2, 4096, 128, dtype=dtype)
    paged = pages.scatter(k, v, [[4096, 4096]], int8=int8).arguments

    def bytes_moved(*lengths):
        with emulator.emulating(80), emulator.counting() as launches:
            ah.attention_paged(q, **paged | {"kv_lengths": torch.tensor([lengths])})
        return sum(x.global_bytes for x in launches if short_name(x.kernel) == "decode")

    # The queries and the splits' sums cost the same at any length, and so cancel.
    for_each_token = (bytes_moved(4096, 3001) - bytes_moved(1000, 77)) / (7097 - 1077)
    stored = 2 * (128 + 4 if int8 else 128 * dtype.itemsize)
    # Each look at the table counts as a sector of 32 bytes, which a page's 16 tokens share.
    assert stored <= for_each_token < stored + 4 * 32 / 16
