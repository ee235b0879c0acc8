"""The short way to the CPU kernels gives what the usual way gives."""

from unittest import mock

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext.ops import _passes, _small_calls
from targets import CPU_TARGETS, each_dtype, on

FUNCTIONS = {
    "attention": lambda *qkv, causal=False, **rest: ah.attention(*qkv, causal=causal, **rest),
    "sdpa": lambda *qkv, causal=False, **rest: ah.scaled_dot_product_attention(
        *qkv, is_causal=causal, enable_gqa=True, **rest
    ),
    "ungrouped sdpa": ah.scaled_dot_product_attention,
}


def usual_way():
    return mock.patch.object(_small_calls, "try_attention", return_value=None)


@on(CPU_TARGETS)
@each_dtype()
@pytest.mark.parametrize("name", ["attention", "sdpa"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 511), (8, 30), (9, 30), (40, 7), (3, 0)])
@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": 0.3}], ids=str)
def test_the_same_bits(target, dtype, name, queries, keys, options):
    q, k, v = target.qkv(queries, keys, 24, dtype, heads=(4, 2), batch=[2])
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    with mock.patch.object(_passes, "forward", side_effect=AssertionError("took the usual way")):
        short = FUNCTIONS[name](q, k, v, **options)
    with usual_way():
        usual = FUNCTIONS[name](q, k, v, **options)
    assert torch.equal(short, usual)
    assert short.is_contiguous()


CHANGES = {
    "a batch of 1": lambda x: x[:1],
    "no batch entry": lambda x: x[:0],
    "no batch": lambda x: x[0],
    "two batches": lambda x: x[None],
    "one head": lambda x: x[:, :1],
    "three heads": lambda x: x[:, :3],
    "no head": lambda x: x[:, :0],
    "no token": lambda x: x[:, :, :0],
    "another dim": lambda x: x[..., :5],
    "no dim": lambda x: x[..., :0],
    "too large a dim": lambda x: x.repeat(1, 1, 1, 200),
    "float64": lambda x: x.double(),
    "integers": lambda x: x.int(),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "a negative view": lambda x: torch.complex(x, x).conj().imag,
    "a list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("change", CHANGES)
def test_the_same_outcome_for_unusual_inputs(name, change):
    def outcome(inputs):
        try:
            out = FUNCTIONS[name](*inputs)
        except (TypeError, ValueError) as error:
            return repr(error)
        return out.shape, out.dtype, out.is_meta or out.tolist()

    qkv = dict(zip("qkv", torch.randn(3, 2, 4, 3, 8), strict=True))
    for changed in ("q", "k", "v", "kv", "qkv"):
        inputs = [CHANGES[change](x) if which in changed else x for which, x in qkv.items()]
        with usual_way():
            expected = outcome(inputs)
        assert outcome(inputs) == expected, changed
