"""What else torch's own attention takes: jagged tensors, tracing, and wrapped projections."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.testing import assert_close

import attnhead_ext as ah


def jagged(lengths, *rest):
    values = torch.randn(sum(lengths), *rest, requires_grad=True)
    return values, torch.nested.nested_tensor_from_jagged(
        values, torch.tensor([0, *lengths]).cumsum(0)
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_on_jagged_tensors(is_causal):
    (q_values, q), (k_values, k) = jagged([2, 5], 4, 8), jagged([6, 3], 2, 8)
    options, q, k = (
        {"is_causal": is_causal, "enable_gqa": True},
        q.transpose(1, 2),
        k.transpose(1, 2),
    )
    found = (q + ah.scaled_dot_product_attention(q, k, k, **options)).transpose(1, 2).values()
    pairs = zip(q_values.split([2, 5]), k_values.split([6, 3]), strict=True)
    each = [torchs(*(y.transpose(0, 1) for y in (x, z, z)), **options) for x, z in pairs]
    expected = q_values + torch.cat(each, 1).transpose(0, 1)
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(x.sin().sum(), (q_values, k_values)) for x in (found, expected))
    )
    with pytest.raises(ValueError, match="key must be a jagged"):
        ah.scaled_dot_product_attention(q, k_values, k)


def test_multihead_gives_a_jagged_result_that_adds_to_its_input():
    layer, (values, x) = ah.MultiheadAttention(8, 2, batch_first=True), jagged([2, 5], 8)
    each = [own + layer(own, own, own)[0] for own in values.split([2, 5])]
    assert_close((x + layer(x, x, x)[0]).values(), torch.cat(each))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trains", [False, True])
def test_a_trace_works_on_new_inputs(trains):
    def attend(q, k, v, mask):
        return ah.scaled_dot_product_attention(q, k, v, mask, is_causal=True)

    def inputs(batch, tokens):
        return [
            *torch.randn(3, batch, 2, tokens, 8, requires_grad=trains),
            torch.randn(tokens, tokens),
        ]

    with torch.set_grad_enabled(trains):
        traced, new = torch.jit.trace(attend, inputs(2, 5)), inputs(3, 11)
        assert_close(traced(*new), attend(*new))


def test_contributions_refuse_an_adapter():
    import peft

    layer, x = ah.MultiheadAttention(8, 2), torch.randn(3, 1, 8)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["out_proj"]), layer)
    with pytest.raises(NotImplementedError, match="Merge any adapters"):
        layer.contributions(x, x, x)
