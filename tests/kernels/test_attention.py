"""Values and gradients of fused attention against the float64 reference."""

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext.kernels import _blockwise
from targets import (
    CPU_TARGETS,
    CUDA_TARGETS,
    EVERY_TARGET,
    HALF_DTYPES,
    assert_attention_accurate,
    cpu_threads,
    each_dtype,
    on,
)

LENGTHS = [(1, 1), (1, 239), (113, 203), (203, 113), (127, 513), (1023, 1024)]
HEAD_DIMS = [1, 8, 40, 59, 64, 80, 96, 111, 128, 192, 256, 512]
each_causal = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@pytest.mark.slow
@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_16_bit_at_every_length_and_dim(target, dtype, dim, queries, keys):
    # The rule goes by the output's size, which a lone number near zero would not show.
    heads = 16 if queries * dim == 1 else 1
    inputs = target.qkv(queries, keys, dim, dtype, heads=(heads, heads))
    # Both, unless plain PyTorch's 16-bit products would take too long on a CPU.
    for causal in [False, True] if queries < 1000 else [dtype == torch.bfloat16]:
        assert_attention_accurate(ah.attention, inputs, causal=causal)


@each_dtype([torch.float32, torch.float64])
@each_causal
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_wide_dtypes_at_every_length(target, dtype, causal, queries, keys):
    inputs = target.qkv(queries, keys, 40, dtype, heads=(1, 1))
    assert_attention_accurate(ah.attention, inputs, causal=causal)


@each_dtype([torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [*HEAD_DIMS, 1024])
def test_wide_dtypes_at_every_dim(target, dtype, dim):
    inputs = target.qkv(70, 113, dim, dtype, heads=(1, 1))
    assert_attention_accurate(ah.attention, inputs, causal=True)


@on(EVERY_TARGET)
@each_dtype()
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 24), (16, 128), (192, 128), (8, 1024)])
def test_grouped_heads_and_another_value_dim(target, dtype, dim, value_dim):
    inputs = target.qkv(70, 150, dim, dtype, value_dim=value_dim, heads=(6, 2))
    assert_attention_accurate(ah.attention, inputs, causal=True, scale=0.2)


@on(EVERY_TARGET)
@each_dtype()
@pytest.mark.parametrize("dim", [32, 128, 256])
def test_masks_with_every_kernel(target, dtype, dim):
    inputs = target.qkv(150, 140, dim, dtype, heads=(2, 1))
    assert_attention_accurate(ah.attention, inputs, mask=target.bools(2, 150, 140))
    bias = target.randn(2, 150, 140, dtype=dtype)
    assert_attention_accurate(ah.attention, inputs, mask=bias, causal=True)


@on(EVERY_TARGET)
@pytest.mark.parametrize("dim", [32, 128, 256])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float16, torch.float32], ids=str)
def test_masks_with_aligned_rows(target, dim, mask_dtype):
    """CUDA reads these 16 bytes at a time, up to the ragged last keys. NaN lies past those."""
    inputs = target.qkv(150, 171, dim, torch.float16, heads=(2, 1))
    wide = target.randn(2, 150, 176)
    wide[..., 171:] = torch.nan
    mask = (wide > -0.5 if mask_dtype == torch.bool else wide.to(mask_dtype))[..., :171]
    assert_attention_accurate(ah.attention, inputs, mask=mask, causal=True)
    assert_attention_accurate(ah.attention, inputs, mask=mask[:, :1])


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(), (45,), (33, 1), (33, 45), (4, 1, 45), (3, 1, 1, 45), (2, 1, 4, 33, 45)], ids=str
)
def test_masks_broadcast(target, dtype, shape):
    inputs = target.qkv(33, 45, 16, dtype, heads=(4, 2), batch=(2, 3))
    assert_attention_accurate(ah.attention, inputs, mask=target.bools(*shape))
    assert_attention_accurate(ah.attention, inputs, mask=target.randn(*shape, dtype=dtype))


@on(CUDA_TARGETS)
@each_dtype([torch.float16, torch.float32])
@each_causal
@pytest.mark.parametrize(("queries", "keys"), [(300, 203), (390, 100), (260, 300)])
def test_several_blocks_of_queries(target, monkeypatch, dtype, causal, queries, keys):
    monkeypatch.setattr(_blockwise, "_SCORES_PER_BLOCK", 1)
    inputs = target.qkv(queries, keys, 16, dtype, value_dim=264, heads=(2, 1))
    assert_attention_accurate(ah.attention, inputs, mask=target.bools(queries, keys), causal=causal)


@on(CPU_TARGETS)
@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("keys", [300, 2300])
def test_converted_keys_are_reused_only_for_their_own_head(target, dtype, keys):
    """One thread meets both KV heads. At this dim it can keep 2,016 keys converted."""
    inputs = target.qkv(19, keys, 512, dtype, heads=(4, 2))
    with cpu_threads(1):
        assert_attention_accurate(ah.attention, inputs)
