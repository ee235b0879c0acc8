"""The binding's quick test of inputs passes only what Python's checks would leave as it is."""

from unittest import mock

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext import kernels, spec

FUNCTIONS = {
    "attention": ah.attention,
    "grouped sdpa": lambda *given: ah.scaled_dot_product_attention(*given, enable_gqa=True),
    "sdpa": ah.scaled_dot_product_attention,
}


def only_pythons_checks():
    return mock.patch.multiple(
        kernels, are_canonical=lambda *_: False, backend_at_hand=lambda _: None
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("mask", [None, torch.ones(3, 3).bool(), torch.zeros(2, 1, 1, 3)])
def test_the_usual_call_skips_pythons_checks(name, mask):
    with mock.patch.object(spec, "prepare_inputs", side_effect=AssertionError):
        assert FUNCTIONS[name](*torch.ones(3, 2, 4, 3, 8), mask).eq(1).all()


CHANGES = {
    "a batch of 1": lambda x: x[:1],
    "no batch entry": lambda x: x[:0],
    "no batch": lambda x: x[0],
    "two batches": lambda x: x[None],
    "two heads": lambda x: x[:, :2],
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
    "a nested tensor": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "a scalar": lambda x: x.sum(),
    "booleans": lambda x: x > 0,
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

    given = dict(zip("qkv", torch.randn(3, 2, 4, 3, 8), strict=True), m=torch.randn(2, 4, 3, 3))
    for changed in ("q", "k", "v", "m", "kv", "qkv", "qkvm"):
        inputs = [CHANGES[change](x) if which in changed else x for which, x in given.items()]
        for some in (inputs, inputs[:3]):
            with only_pythons_checks():
                expected = outcome(some)
            assert outcome(some) == expected, changed
