"""The registered operators describe themselves truly to torch's tracing tools."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attnhead_ext as ah
from attnhead_ext._accuracy import value_and_gradients
from attnhead_ext.ops import _options
from targets import fused_and_staged

ops = torch.ops.attnhead_ext


def samples():
    q, k, v = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 3)
    options = {"window": (3, 1), "softcap": 5.0, "sinks": torch.randn(4)}
    problem = _options.problem(q, k, v, torch.randn(1, 5, 7), True, 0.5, 0.1, **options)
    spans = [torch.tensor([[0, 2], [2, 5]])] * 2
    packed = _options.problem(q[0], k[0], v[0], None, True, 0.5, 0.0, spans=spans)
    saved, packed_saved = ops._attention(*problem, True), ops._attention(*packed, True)
    return {
        "_product": (q, k.mT, 4, 0.5),
        "_softmax": (q, None, True),
        "_softmax_backward": (q, q),
        "_attention": (*problem, True),
        "_attention in inference": (*problem, False),
        "_attention packed": (*packed, True),
        "_attention_backward": (*saved[:2], *saved, True, *problem),
        "_attention_backward packed": (packed_saved[0], None, *packed_saved, False, *packed),
    }


@pytest.mark.parametrize("name", samples())
def test_schema_and_fake(name):
    checks = ("test_schema", "test_faketensor")
    operator = getattr(ops, name.split()[0])
    results = torch.library.opcheck(operator, samples()[name], test_utils=checks)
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


def test_tensors_that_the_dispatcher_must_see_first():
    """Ordinary calls skip it. These have memory that is not their value, or none."""
    q, k, v = torch.randn(3, 2, 5, 8)
    lazily_negated = torch.complex(v, v).conj().imag
    assert lazily_negated.is_neg()
    torch.testing.assert_close(ah.attention(q, k, lazily_negated), -ah.attention(q, k, v))
    assert not ah.attention(q, k, torch._efficientzerotensor(v.shape)).any()


def test_a_trace_records_the_operator():
    graph = make_fx(lambda x: ah.attention(x, x, x))(torch.randn(2, 5, 8))
    other = torch.randn(2, 5, 8)
    torch.testing.assert_close(graph(other), ah.attention(other, other, other))


def test_a_forward_mode_derivative_raises_instead_of_being_dropped():
    x = torch.randn(2, 5, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ah.attention(forward_ad.make_dual(x, x), x, x)


def test_public_names():
    assert all(hasattr(ah, name) for name in ah.__all__)
    assert not [name for name in dir(ah.ops) + dir(ah.nn) if not name.startswith("_")]
