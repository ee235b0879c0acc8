"""The registered operators describe themselves truly to torch's tracing tools."""

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import value_and_gradients
from targets import fused_and_staged

ops = torch.ops.attnhead_ext


def samples():
    q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 3)
    problem = (q, k, v, torch.rand(2, 4, 5, 7) < 0.7, 0.5, 2)
    out, row_state = ops._attention(*problem)
    return {
        "_product": (q, k.mT, 4, 0.5),
        "_softmax": (q, None, 3),
        "_softmax_backward": (q, q),
        "_attention": problem,
        "_attention_backward": (out, out, row_state, *problem),
    }


@pytest.mark.parametrize("name", samples())
def test_schema_and_fake(name):
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(getattr(ops, name), samples()[name], test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


@fused_and_staged
def test_meta_tensors(attend):
    q = torch.empty(2, 4, 5, 8, device="meta", requires_grad=True)
    out = attend(q, q, q[..., :3], causal=True)
    out.sum().backward()
    assert (out.shape, q.grad.shape) == ((2, 4, 5, 3), q.shape)


@fused_and_staged
def test_inside_a_compiled_function(attend):
    def layer(q, k, v):
        return attend(2 * q, k, v, causal=True).tanh()

    *inputs, grad = torch.randn(4, 2, 3, 9, 8)
    compiled = value_and_gradients(torch.compile(layer, backend="aot_eager"), inputs, grad)
    torch.testing.assert_close(compiled, value_and_gradients(layer, inputs, grad))


def test_public_names():
    assert all(hasattr(ah, name) for name in ah.__all__)
    assert not [name for name in dir(ah.ops) + dir(ah.nn) if not name.startswith("_")]
