"""Each key's largest weight."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
from attnhead_ext._accuracy import measure_inference_errors
from targets import (
    CPU_TARGETS,
    EVERY_TARGET,
    LargestTensor,
    assert_passed,
    cpu_threads,
    deterministic,
    each_dtype,
    on,
)


def assert_key_max_accurate(q, k, **options):
    def ours(q, k):
        return ah.head_stats(q, k, stats="key_max", **options).key_max

    def of_the_reference(q, k):
        identity = torch.eye(k.shape[-2]).to(k).expand(*k.shape[:-1], -1)
        pattern = ah.reference.attention(q, k, identity, **options)
        return pattern.amax(-2).to(torch.promote_types(q.dtype, torch.float32))

    assert_passed(measure_inference_errors(ours, of_the_reference, [q, k]))


@on(EVERY_TARGET)
@each_dtype()
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (150, 150), (140, 9)])
def test_it_is_the_largest_of_each_column(target, dtype, queries, keys):
    q, k, _ = target.qkv(queries, keys, 24, dtype, heads=(4, 2))
    assert_key_max_accurate(2 * q, k, causal=True)


@each_dtype([torch.bfloat16, torch.float64])
def test_with_every_option_and_in_deterministic_mode(target, dtype):
    q, k, _ = target.qkv(130, 200, 16, dtype, batch=[2])
    k[1, :, 150:] = torch.nan
    options = {"window": (40, 3), "keep_first": 2, "softcap": 3.0, "sinks": target.randn(2)}
    options |= {"kv_lengths": target.tensor([200, 150]), "mask": target.bools(130, 200)}
    with deterministic():
        assert_key_max_accurate(q, k, **options)


@on(CPU_TARGETS)
def test_threads_that_split_a_head_agree(target):
    q, k, _ = target.qkv(600, 90, 8, torch.float32, heads=(1, 1))
    with cpu_threads(3):
        assert_key_max_accurate(q, k)


def test_memory_is_linear():
    q = torch.randn(2, 2048, 8)
    with LargestTensor() as largest:
        ah.head_stats(q, q, stats="key_max")
    assert largest.size <= 2 * q.numel()


def test_it_comes_only_when_named_and_is_no_sixth_field():
    q = torch.randn(2, 9, 8)
    usual, named = ah.head_stats(q, q), ah.head_stats(q, q, stats=["key_mass", "key_max"])
    assert type(usual) is ah.HeadStats
    assert usual.key_max is None
    assert isinstance(named, ah.HeadStats)
    entropy, _, _, key_mass, _ = named
    assert entropy is None
    assert torch.equal(key_mass, usual.key_mass)
    assert "key_max=tensor" in repr(named)
    copies = [copy.deepcopy(named), pickle.loads(pickle.dumps(named)), named._replace(argmax=q)]
    assert all(torch.equal(x.key_max, named.key_max) for x in copies)


def test_it_survives_vmap_and_compile():
    def measured(q):
        return ah.head_stats(q, q, stats=["entropy", "key_max"])

    q = torch.randn(3, 2, 9, 8)
    expected = ah.attention_pattern(q, q).amax(-2)
    assert_close(torch.vmap(lambda x: ah.head_stats(x, x, stats="key_max").key_max)(q), expected)
    assert_close(torch.compile(measured, fullgraph=True, backend="aot_eager")(q).key_max, expected)
    assert_close(torch.utils._pytree.tree_map(lambda x: x, measured(q)).key_max, expected)
