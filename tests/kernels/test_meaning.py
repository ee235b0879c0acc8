"""What makes this attention, checked without the reference."""

import math

import pytest
import torch

import attnhead_ext as ah
from targets import each_dtype, fused_and_staged


@fused_and_staged
@each_dtype()
@pytest.mark.parametrize("changed", [1, 64, 131, 199])
def test_a_future_token_leaves_earlier_outputs_bit_for_bit(target, attend, dtype, changed):
    inputs = target.qkv(200, 200, 32, dtype)
    before = attend(*inputs, causal=True)
    for tensor in inputs:
        tensor[:, changed] = 30 * target.randn(2, 32, dtype=dtype)
    after = attend(*inputs, causal=True)
    assert torch.equal(before[:, :changed], after[:, :changed])
    assert not torch.equal(before[:, changed], after[:, changed])


@fused_and_staged
@each_dtype()
def test_changing_one_head_leaves_the_others_alone(target, attend, dtype):
    inputs = target.qkv(70, 90, 32, dtype, heads=(4, 4))
    before = attend(*inputs)
    for tensor in inputs:
        tensor[2] = torch.randn_like(tensor[2])
    unchanged = [torch.equal(a, b) for a, b in zip(before, attend(*inputs), strict=True)]
    assert unchanged == [True, True, False, True]


@fused_and_staged
@each_dtype()
@pytest.mark.parametrize("dim", [4, 64, 100])
def test_the_scale_is_one_over_the_root_of_the_head_dim(target, attend, dtype, dim):
    # Two keys with dot products dim / 4 and 0, and a value of 1 on the first.
    q = torch.full((1, dim), 0.25, dtype=dtype, device=target.device)
    k = torch.tensor([[1.0], [0.0]], dtype=dtype, device=target.device).expand(2, dim)
    expected = 1 / (1 + math.exp(-dim / 4 / math.sqrt(dim)))
    assert attend(q, k, k[:, :1]).item() == pytest.approx(expected, abs=2 * torch.finfo(dtype).eps)


@each_dtype()
def test_pattern_rows_sum_to_one(target, dtype):
    q, k, v = target.qkv(113, 203, 32, dtype)
    mask = target.bools(113, 203)
    pattern = ah.masked_softmax(ah.qk_scores(q, k), mask, causal=True)
    fused_sums = ah.attention(q, k, torch.ones_like(v), mask, causal=True)
    tolerance = (1 if dtype.itemsize == 2 else 16) * torch.finfo(dtype).eps
    assert (pattern.double().sum(-1) - 1).abs().max() <= tolerance
    assert (fused_sums.double() - 1).abs().max() <= tolerance
    assert pattern.min() >= 0
    assert not pattern[:, ~mask].any()


@fused_and_staged
def test_causal_puts_the_last_query_at_the_last_key(target, attend):
    q, k, v = target.qkv(50, 50, 16, torch.float32)
    torch.testing.assert_close(
        attend(q[:, -3:], k, v, causal=True), attend(q, k, v, causal=True)[:, -3:]
    )
