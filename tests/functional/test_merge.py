"""Merging attention over parts of the keys gives attention over all of them."""

import math

import pytest
import torch

import attnhead_ext as ah
from targets import assert_attention_accurate, each_dtype


def in_parts(q, k, v, mask, sinks=None, return_lse=True):
    cuts = [slice(0, 0), slice(0, 50), slice(50, 51), slice(51, None)]
    parts = [
        ah.attention(
            *(q, k[..., cut, :], v[..., cut, :], mask[..., cut]),
            sinks=sinks if cut is cuts[1] else None,
            return_lse=return_lse,
        )
        for cut in cuts
    ]
    return ah.merge_attention(*zip(*parts, strict=True))


@each_dtype()
@pytest.mark.parametrize("with_sinks", [False, True])
def test_values_and_gradients(target, dtype, with_sinks):
    """Row 3 sees no key at all, and row 4 none in one part."""
    mask = target.bools(40, 120)
    mask[3] = mask[4, :50] = False
    options = {"mask": mask, "sinks": target.randn(2) if with_sinks else None, "return_lse": True}
    assert_attention_accurate(in_parts, target.qkv(40, 120, 16, dtype), **options)


def test_merging_is_associative_and_takes_stacked_parts():
    outs, lses = torch.randn(3, 4, 5, 8).double(), 300 * torch.randn(3, 4, 5).double()
    lses[:2, 0] = -math.inf
    out, lse = ah.merge_attention(outs[:2], lses[:2])
    in_two_steps = ah.merge_attention([out, outs[2]], [lse, lses[2]])
    torch.testing.assert_close(in_two_steps, ah.merge_attention(outs, lses))


def test_gradcheck():
    leaves = [torch.randn(shape).double().requires_grad_() for shape in ((3, 4, 2), (3, 4))]
    assert torch.autograd.gradcheck(ah.merge_attention, leaves)
