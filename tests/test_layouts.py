"""Strides, alignment and batch shapes change no result."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attnhead_ext as ah
from attnhead_ext._unfused import staged_attention
from targets import (
    DTYPES,
    assert_attention_accurate,
    each_dtype,
    fused_and_staged,
)


def _swapped(x, a, b):
    return x.transpose(a, b).contiguous().transpose(a, b)


def _in_wider_rows(x, extra):
    """What lies between the rows is NaN, or True."""
    return torch.nn.functional.pad(x, (0, extra), value=torch.nan)[..., : x.shape[-1]]


LAYOUTS = {
    "contiguous": lambda x: x,
    "tokens before heads": lambda x: _swapped(x, -2, -3),
    "column-major": lambda x: _swapped(x, -1, -2),
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "aligned slice": lambda x: _in_wider_rows(x, 8),
    "odd row stride": lambda x: _in_wider_rows(x, 1),
    "odd start": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape),
    "one row expanded": lambda x: x[..., :1, :].expand(x.shape),
    "one element expanded": lambda x: x.flatten()[0].expand(x.shape),
}


@fused_and_staged
@each_dtype()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_in_one_layout(target, attend, dtype, layout):
    inputs = target.qkv(40, 72, 24, dtype, batch=[2])
    others = target.randn(2, 2, 40, 24, dtype=dtype), target.randn(2, 2, 40, 72, dtype=dtype)
    *inputs, grad, mask = map(LAYOUTS[layout], [*inputs, *others])
    assert_attention_accurate(attend, inputs, grad, mask=mask)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(data=st.data())
def test_any_mix_of_shapes_layouts_and_options(target, data):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    def laid_out(tensor):
        return LAYOUTS[choose(*LAYOUTS)](tensor)

    torch.manual_seed(0)
    queries, keys, dim, value_dim = (data.draw(st.integers(1, top)) for top in (200, 200, 140, 140))
    dtype, heads, batch = choose(*DTYPES), choose((1, 1), (2, 2), (3, 1)), choose((), (2,))
    inputs = target.qkv(queries, keys, dim, dtype, value_dim=value_dim, heads=heads, batch=batch)
    grad = target.randn(*batch, heads[0], queries, value_dim, dtype=dtype)
    make_mask = choose(None, target.bools, target.randn)
    assert_attention_accurate(
        choose(ah.attention, staged_attention),
        list(map(laid_out, inputs)),
        laid_out(grad),
        mask=make_mask and laid_out(make_mask(choose(1, heads[0]), choose(1, queries), keys)),
        causal=choose(False, True),
    )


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
