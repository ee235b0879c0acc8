"""Strides, alignment and batch shapes change no result."""

import pytest
import torch

from layouts import LAYOUTS
from targets import (
    assert_attention_accurate,
    each_dtype,
    fused_and_staged,
)


@fused_and_staged
@each_dtype()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_in_one_layout(target, attend, dtype, layout):
    inputs = target.qkv(40, 72, 24, dtype, batch=[2])
    if layout == "one element expanded":  # equal terms add up, to scores sqrt(dim) times the usual
        inputs[0] /= 24**0.5
    others = target.randn(2, 2, 40, 24, dtype=dtype), target.randn(2, 2, 40, 72, dtype=dtype)
    *inputs, grad, mask = map(LAYOUTS[layout], [*inputs, *others])
    assert_attention_accurate(attend, inputs, grad, mask=mask)


@fused_and_staged
@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("q_shape", "kv_shape"),
    [
        ((), ()),
        ((3,), ()),
        ((2, 4), (2,)),
        ((1, 2), (3, 2)),
        ((2, 1, 2), (1, 3, 1)),
        ((2, 3, 2, 2), (2, 1, 2, 2)),
    ],
    ids=str,
)
def test_any_rank_and_broadcast_batches(target, attend, dtype, q_shape, kv_shape):
    q = target.randn(*q_shape, 9, 8, dtype=dtype)
    k, v = target.randn(2, *kv_shape, 11, 8, dtype=dtype)
    assert_attention_accurate(attend, [q, k, v], causal=True)


@fused_and_staged
@pytest.mark.parametrize("far_dim", range(4), ids=["batches", "heads", "rows", "columns"])
def test_offsets_past_2_to_the_31(target, attend, far_dim):
    """The storage is 4 GiB and more, but only a few pages of it are touched."""
    far_stride = (2**31 // 7 // 8 + 1) * 8
    storage = torch.empty(7 * far_stride + 4096, dtype=torch.float16, device=target.device)
    strides = [64, 8, 1]
    strides.insert(far_dim, far_stride)
    *inputs, grad, mask = (
        storage.as_strided((8, 8, 8, 8), strides, 512 * index).normal_() for index in range(5)
    )
    assert_attention_accurate(attend, inputs, grad, mask=mask)
