"""Every kernel reads a sparse mask as the dense one that it stands for."""

from functools import partial

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import statistics_errors
from mask_functions import MASKS, mask_functions, written_out
from targets import (
    EVERY_TARGET,
    assert_attention_accurate,
    assert_passed,
    each_dtype,
    on,
    one_dtype_per_kernel,
)


def both_forms(target, name, sizes):
    function = mask_functions(target.device)[name]
    sparse = ah.sparse_mask(
        function, *sizes[2:], batch=sizes[0], heads=sizes[1], device=target.device
    )
    return sparse, written_out(function, sizes, target.device)


def assert_as_dense(target, name, inputs, **options):
    sparse, dense = both_forms(target, name, (*inputs[0].shape[:3], inputs[1].shape[2]))
    reference = partial(ah.reference.attention, mask=dense)
    assert_attention_accurate(
        partial(ah.attention, mask=sparse), inputs, None, reference, **options
    )


@one_dtype_per_kernel(torch.bfloat16)
@pytest.mark.parametrize("name", MASKS)
def test_each_kind_of_mask(target, dtype, name):
    assert_as_dense(target, name, target.qkv(203, 170, 24, dtype, heads=(2, 1), batch=[2]))


@on(EVERY_TARGET)
@each_dtype([torch.float16, torch.float32])
@pytest.mark.parametrize("dim", [64, 128, 200])
def test_with_every_other_option_in_every_shape_of_tile(target, dtype, dim):
    per_head = target.tensor([0.1, 0.02])
    options = {
        "causal": True,
        "window": (100, 0),
        "keep_first": 3,
        "softcap": 5.0,
        "dropout_p": 0.1,
    }
    options |= {"alibi_slopes": per_head, "sinks": per_head, "kv_lengths": target.tensor([150])}
    inputs = target.qkv(140, 165, dim, dtype, batch=[1])
    assert_as_dense(target, "dilated", inputs, return_lse=True, **options)


@one_dtype_per_kernel(torch.float16)
@pytest.mark.parametrize("queries", [1, 5])
def test_decoding(target, dtype, queries):
    assert_as_dense(target, "dilated", target.qkv(queries, 333, 32, dtype, heads=(4, 2), batch=[2]))


@one_dtype_per_kernel(torch.float16)
def test_statistics_and_patterns(target, dtype):
    q, k, _ = target.qkv(150, 133, 32, dtype, batch=[2])
    sparse, dense = both_forms(target, "dilated", (2, 2, 150, 133))
    targets = torch.arange(150, device=target.device)
    found = ah.head_stats(q, k, sparse, targets=targets)
    assert_passed(statistics_errors(q, k, targets, found=found, mask=dense).values())
    chosen = {"heads": [1], "rows": [149, 3, 64]}
    assert torch.equal(*(ah.attention_pattern(q, k, x, **chosen) for x in (sparse, dense)))
