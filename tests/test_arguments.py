"""Bad input raises an exception that names the argument."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
from torch.utils.dlpack import to_dlpack

import attnhead_ext as ah
from attnhead_ext.ops import _backend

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
        ({"mask": ones(4, 5, requires_grad=True)}, NotImplementedError, "mask requires a gradient"),
        ({"causal": "no"}, TypeError, "causal is a str"),
        ({"scale": ones(())}, TypeError, "scale is a Tensor"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": -math.inf}, ValueError, "scale is -inf"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"dropout_p": 0.1}, NotImplementedError, "dropout_p is 0.1"),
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


def test_a_learned_mask_works_when_no_gradient_is_taken():
    with torch.no_grad():
        out = ah.attention(**GOOD, mask=ones(4, 5, requires_grad=True))
    torch.testing.assert_close(out, ones(2, 8, 4, 3))


def test_a_tensor_whose_storage_was_freed():
    k = ones(2, 2, 5, 16)
    k.untyped_storage().resize_(0)
    with raises(ValueError, "k must have storage"):
        ah.attention(**GOOD | {"k": k})


def test_a_cuda_tensor_on_a_cpu_only_build_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(_backend, "BUILT_WITH_CUDA", False)
    with pytest.raises(RuntimeError, match=r"cuda:0.*built without CUDA.*pip install"):
        _backend.backend_for(SimpleNamespace(is_cuda=True, device="cuda:0"))


@pytest.mark.parametrize(
    ("position", "wrong", "name"),
    [
        (1, ones(1, 5, 7), "k"),
        (1, ones(3, 5, 8), "k"),
        (2, ones(1, 4, 8), "v"),
        (2, ones(1, 5, 8).half(), "v"),
        (2, ones(2, 1, 5, 8), "v"),
        (3, ones(2, 4, 4), "mask"),
        (4, ones(2, 3, 8), "out"),
        (4, None, "out"),
        (5, ones(2, 4, 1), "row_state"),
    ],
)
def test_the_extension_checks_again_what_python_has_checked(position, wrong, name):
    tensors = [ones(2, 4, 8), ones(1, 5, 8), ones(1, 5, 8), None, ones(2, 4, 8), ones(2, 4, 2)]
    tensors[position] = wrong
    capsules = tuple(tensor if tensor is None else to_dlpack(tensor) for tensor in tensors)
    with pytest.raises(ValueError, match=f"^{name} must"):
        _backend.backend_for(tensors[0]).kernels.attention(capsules, 1.0, 0)
