"""The drop-in against torch's own function, on its plain math path in float64."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import attnhead_ext as ah
from attnhead_ext._accuracy import value_and_gradients
from targets import assert_accurate


def assert_matches_torch(inputs, torch_options=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        theirs = partial(torch_sdpa, **(torch_options or options))
        grad = torch.randn_like(theirs(*inputs))
        expected = value_and_gradients(theirs, inputs, grad)
    ours = partial(ah.scaled_dot_product_attention, **options)
    torch.testing.assert_close(value_and_gradients(ours, inputs, grad), expected)


@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (7, 150), (150, 7)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causal_counts_from_the_first_key(target, queries, keys, is_causal):
    assert_matches_torch(
        target.qkv(queries, keys, 8, torch.float64), is_causal=is_causal, scale=0.3
    )


@pytest.mark.parametrize(("queries", "keys"), [(70, 300), (300, 70)])
def test_16_bit_causal_counts_from_the_first_key(target, queries, keys):
    inputs = target.qkv(queries, keys, 16, torch.float16)
    lower = torch.ones(queries, keys, dtype=torch.bool, device=target.device).tril()
    ours = partial(ah.scaled_dot_product_attention, is_causal=True)
    assert_accurate(ours, partial(ah.reference.attention, mask=lower), inputs)


def test_masks(target):
    inputs = target.qkv(9, 11, 8, torch.float64, batch=[3])
    mask = target.bools(3, 1, 9, 11)
    assert_matches_torch(inputs, attn_mask=mask)
    assert_matches_torch(inputs, attn_mask=target.randn(9, 11, dtype=torch.float64))
    assert_matches_torch(inputs, {"attn_mask": mask.tril()}, attn_mask=mask, is_causal=True)


@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [
        (((), (), ()), False),
        (((3,), (3,), (3,)), False),
        (((2, 3, 2), (1, 3, 2), (2, 1, 2)), False),
        (((2, 4), (2, 1), (2, 1)), False),
        (((2, 1), (2, 4), (2, 4)), False),
        (((1,), (1,), (4,)), False),
        (((), (4,), (1,)), False),
        (((2, 6), (2, 2), (2, 2)), True),
        (((2, 12), (2, 2), (2, 3)), True),
    ],
    ids=str,
)
def test_heads_and_batches_broadcast(target, leading, enable_gqa):
    inputs = [target.randn(*shape, 5, 4, dtype=torch.float64) for shape in leading]
    assert_matches_torch(inputs, enable_gqa=enable_gqa)


def test_errors_use_torchs_argument_names():
    query, key = torch.ones(4, 3, 8), torch.ones(2, 3, 8)
    with pytest.raises(ValueError, match=r"key has 2 heads.*enable_gqa"):
        ah.scaled_dot_product_attention(query, key, key)
    with pytest.raises(ValueError, match="attn_mask has shape"):
        ah.scaled_dot_product_attention(query, query, query, torch.ones(2, 2))
