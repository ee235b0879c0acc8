"""Bad input raises an exception that names the argument."""

import math
import re
from types import SimpleNamespace

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext import spec
from attnhead_ext.kernels import Results, _backend, _build

ones = torch.ones
GOOD = {"q": ones(2, 8, 4, 16), "k": ones(2, 2, 5, 16), "v": ones(2, 2, 5, 3)}


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "q is a list"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"k": GOOD["k"].to_sparse()}, TypeError, "k is sparse"),
        ({"q": GOOD["q"].long()}, TypeError, "q has dtype torch.int64"),
        ({"q": GOOD["q"].cfloat()}, TypeError, "q has dtype torch.complex64"),
        ({"v": GOOD["v"].half()}, TypeError, "v has dtype torch.float16, but q has torch.float32"),
        ({"k": GOOD["k"].to("meta")}, ValueError, "k is on meta, but q is on cpu"),
        ({"q": ones(16)}, ValueError, "q has shape [16]"),
        ({"k": ones(2, 3, 5, 16)}, ValueError, "k has 3 heads, which does not divide q's 8"),
        ({"k": ones(2, 0, 5, 16)}, ValueError, "k has 0 heads"),
        ({"v": ones(2, 4, 5, 3)}, ValueError, "v has 4 heads, but k has 2"),
        ({"v": ones(2, 2, 6, 3)}, ValueError, "v has 6 tokens, but k has 5"),
        ({"k": ones(2, 2, 5, 15)}, ValueError, "k has 15 dims, but q has 16"),
        ({"k": ones(3, 2, 5, 16)}, ValueError, "k has batch shape [3]"),
        ({"v": ones(2, 2, 5, 1025)}, ValueError, "v has a head dim of 1025"),
        ({"q": ones(1).expand(8, 2**29 + 1, 16)}, ValueError, "q has shape [8, 536870913, 16]"),
        ({"mask": True}, TypeError, "mask is a bool"),
        ({"mask": ones(4, 5).long()}, TypeError, "mask has dtype torch.int64"),
        ({"mask": ones(5, 4)}, ValueError, "mask has shape [5, 4]"),
        ({"mask": ones(1, 2, 8, 4, 5)}, ValueError, "mask has shape [1, 2, 8, 4, 5]"),
        ({"mask": ones(4, 5, device="meta")}, ValueError, "mask is on meta"),
        ({"causal": "no"}, TypeError, "causal is a str"),
        ({"scale": ones(())}, TypeError, "scale is a Tensor"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": -math.inf}, ValueError, "scale is -inf"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"dropout_p": math.nan}, ValueError, "dropout_p is nan"),
        ({"dropout_p": None}, TypeError, "dropout_p is a NoneType"),
        ({"window": 3}, TypeError, "window is 3, and must be (left, right)"),
        ({"window": (1, 2, 3)}, TypeError, "window is (1, 2, 3)"),
        ({"window": (1.5, 0)}, TypeError, "a side of window is a float"),
        ({"window": (None, 0)}, TypeError, "a side of window is a NoneType"),
        ({"window": (0, -2)}, ValueError, "a side of window is -2"),
        ({"window": -2 * ones(8, 2).long()}, ValueError, "a side of window is -2"),
        ({"window": ones(8, 2)}, TypeError, "window has dtype torch.float32"),
        ({"window": ones(2, 2).long()}, ValueError, "window has shape [2, 2], and must have"),
        ({"keep_first": -1}, ValueError, "keep_first is -1"),
        ({"keep_first": False}, TypeError, "keep_first is a bool"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"softcap": math.inf}, ValueError, "softcap is inf"),
        ({"softcap": math.nan}, ValueError, "softcap is nan"),
        ({"softcap": "30"}, TypeError, "softcap is a str"),
        ({"alibi_slopes": ones(2)}, ValueError, "alibi_slopes has shape [2]"),
        ({"alibi_slopes": [1.0] * 8}, TypeError, "alibi_slopes is a list"),
        ({"alibi_slopes": ones(8).requires_grad_()}, NotImplementedError, "alibi_slopes requires"),
        ({"sinks": ones(2, 8)}, ValueError, "sinks has shape [2, 8], and must have [heads], [8]"),
        ({"sinks": ones(8).long()}, TypeError, "sinks has dtype torch.int64"),
        ({"sinks": ones(8, device="meta")}, ValueError, "sinks is on meta"),
        ({"kv_lengths": 3}, TypeError, "kv_lengths is a int"),
        ({"kv_lengths": ones(2)}, TypeError, "kv_lengths has dtype torch.float32"),
        ({"kv_lengths": ones(2).bool()}, TypeError, "kv_lengths has dtype torch.bool"),
        ({"kv_lengths": ones(3).long()}, ValueError, "kv_lengths has shape [3]"),
        ({"kv_lengths": torch.tensor([5, 6])}, ValueError, "kv_lengths holds 6"),
        ({"kv_lengths": torch.tensor([-1, 5])}, ValueError, "kv_lengths holds -1"),
        ({"return_lse": 1}, TypeError, "return_lse is a int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_attention(changes, kind, message):
    with raises(kind, message):
        ah.attention(**GOOD | changes)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (ah.qk_scores, (ones(4, 2, 8), ones(4, 2, 7)), "k has 7 dims, but q has 8"),
        (ah.qk_scores, (ones(4, 2, 8), ones(3, 2, 8)), "k has 3 heads"),
        (ah.masked_softmax, (ones(5),), "scores has shape [5]"),
        (ah.masked_softmax, (ones(2, 5), ones(3, 5)), "mask has shape [3, 5]"),
        (ah.aggregate_values, (ones(2, 5), ones(6, 3)), "v has 6 keys, but pattern has 5"),
        (ah.aggregate_values, (ones(4, 2, 5), ones(8, 5, 3)), "v has 8 heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stages(function, arguments, message):
    with raises(ValueError, message):
        function(*arguments)


OFFSETS = torch.tensor([0, 2, 5])
PACKED = {"q": ones(5, 4, 8), "k": ones(5, 2, 8), "v": ones(5, 2, 3)}
PACKED |= {"q_offsets": OFFSETS, "kv_offsets": OFFSETS}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"q": ones(1, 5, 4, 8)}, ValueError, "q has shape [1, 5, 4, 8], and must be [tokens"),
        ({"k": ones(5, 3, 8)}, ValueError, "k has 3 heads, which does not divide q's 4"),
        ({"v": ones(6, 2, 3)}, ValueError, "v has 6 tokens, but k has 5"),
        ({"q_offsets": [0, 2, 5]}, TypeError, "q_offsets is a list"),
        ({"q_offsets": OFFSETS.float()}, TypeError, "q_offsets has dtype torch.float32"),
        ({"q_offsets": OFFSETS[:0]}, ValueError, "q_offsets has shape [0]"),
        ({"q_offsets": OFFSETS[None]}, ValueError, "q_offsets has shape [1, 3]"),
        ({"kv_offsets": OFFSETS[:2]}, ValueError, "kv_offsets has 2 entries, but q_offsets has 3"),
        ({"q_offsets": OFFSETS.flip(0)}, ValueError, "q_offsets goes from 5 to 2"),
        ({"kv_offsets": OFFSETS + 1}, ValueError, "kv_offsets goes from 3 to 6"),
        ({"kv_offsets": OFFSETS - 1}, ValueError, "kv_offsets goes from -1 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_attention_packed(changes, kind, message):
    with raises(kind, message):
        ah.attention_packed(**PACKED | changes)


@pytest.mark.parametrize(
    ("outs", "lses", "kind", "message"),
    [
        ([], [], ValueError, "outs is empty"),
        ([ones(2, 3)], 1.0, TypeError, "lses is a single float"),
        ([ones(2, 3)], [None], TypeError, "lses[0] is a NoneType"),
        ([ones(2, 3)] * 2, [ones(2)], ValueError, "lses has 1 parts, but outs has 2"),
        ([ones(2, 3), ones(2, 4)], [ones(2)] * 2, ValueError, "outs[1] has shape [2, 4]"),
        ([ones(2, 3)], [ones(2, 1)], ValueError, "lses[0] has shape [2, 1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_merge_attention(outs, lses, kind, message):
    with raises(kind, message):
        ah.merge_attention(outs, lses)


def test_a_tensor_whose_storage_was_freed():
    k = ones(2, 2, 5, 16)
    k.untyped_storage().resize_(0)
    with raises(ValueError, "k must have storage"):
        ah.attention(**GOOD | {"k": k})


def test_a_cuda_tensor_on_a_cpu_only_build_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(_build, "BUILD", _build.Build("", None, [], "There was no nvcc."))
    with pytest.raises(RuntimeError, match=r"cuda:0.*built without CUDA. There was no nvcc"):
        _backend.backend_for(SimpleNamespace(is_cuda=True, device="cuda:0"))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("k", ones(1, 5, 7)),
        ("k", ones(3, 5, 8)),
        ("v", ones(1, 4, 8)),
        ("v", ones(1, 5, 8).half()),
        ("mask", ones(2, 4, 4)),
        ("sinks", ones(1)),
        ("slopes", ones(2).double()),
        ("windows", ones(2, 1).long()),
        ("kv_lengths", ones(3)),
        ("kv_lengths", ones(2).long()),
        ("query_spans", ones(3, 1).long()),
        ("seeds", ones(2).int()),
        ("out", ones(2, 3, 8)),
        ("out", None),
        ("lse", ones(2, 3)),
        ("row_state", ones(2, 4, 1)),
    ],
)
def test_the_extension_checks_again_what_python_has_checked(name, wrong):
    q, k = ones(3, 2, 4, 8), ones(3, 1, 5, 8)
    backend = _backend.backend_for(q)
    problem, results = (
        fields._replace(**{name: wrong}) if name in fields._fields else fields
        for fields in (spec.describe(q, k, k, None), Results(q, None, None))
    )
    with pytest.raises(ValueError, match=f"^{name} must"):
        backend.kernels.attention(problem, results)
