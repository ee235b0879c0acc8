import pytest
import torch

import attnhead_ext as ah
from targets import assert_accurate, each_dtype


@each_dtype()
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
def test_matches_the_pure_python_head(target, dtype, batch):
    head = ah.AttentionHead(48, 16, causal=True, bias=True).to(target.device, dtype)
    names = [name for name, _ in head.named_parameters()]
    parameters = [0.15 * torch.randn_like(parameter) for parameter in head.parameters()]
    mask = target.bools(*batch, 1, 37)

    def ours(x, *values):
        return torch.func.functional_call(head, dict(zip(names, values, strict=True)), (x, mask))

    def reference(x, *values):
        return ah.reference.head(x, mask=mask, causal=True, **dict(zip(names, values, strict=True)))

    assert_accurate(ours, reference, [target.randn(*batch, 37, 48, dtype=dtype), *parameters])


def test_the_pattern_is_the_one_that_forward_uses(target):
    head = ah.AttentionHead(24, 8, causal=True).to(target.device)
    x, mask = target.randn(2, 10, 24), target.bools(2, 10, 10)
    torch.testing.assert_close(head.pattern(x, mask) @ (x @ head.W_V), head(x, mask))


@pytest.mark.parametrize("bias", [False, True])
def test_state_dict(bias):
    head = ah.AttentionHead(24, 8, bias=bias)
    expected = {"W_Q": (24, 8), "W_K": (24, 8), "W_V": (24, 8)}
    expected |= {"b_Q": (8,), "b_K": (8,), "b_V": (8,)} if bias else {}
    assert {name: tensor.shape for name, tensor in head.state_dict().items()} == expected
    copy, x = ah.AttentionHead(24, 8, bias=bias), torch.randn(5, 24)
    copy.load_state_dict(head.state_dict())
    assert torch.equal(copy(x), head(x))


def test_trains_under_autocast():
    head = ah.AttentionHead(16, 8, causal=True, bias=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = head(torch.randn(2, 9, 16))
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert head.W_Q.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: ah.AttentionHead(0, 8), ValueError, "d_model is 0"),
        (lambda: ah.AttentionHead(8, 2.0), TypeError, "d_head is a float"),
        (lambda: ah.AttentionHead(8, 1025), ValueError, "d_head is 1025"),
        (lambda: ah.AttentionHead(8, 4)(torch.ones(3, 7)), ValueError, "x has 7 features"),
        (lambda: ah.AttentionHead(8, 4)(torch.ones(8)), ValueError, "x has shape"),
        (lambda: ah.AttentionHead(8, 4)(torch.ones(3, 8).double()), TypeError, "x has dtype"),
    ],
)
def test_bad_arguments(build, kind, message):
    with pytest.raises(kind, match=message):
        build()
