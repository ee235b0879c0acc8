from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import attnhead_ext as ah
from targets import SEEDS, with_seeds

pytestmark = pytest.mark.float64


def leaves(target, *shapes):
    return [target.randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]


def mask_of(kind, target, queries, keys):
    if kind == "boolean":
        return target.bools(queries, keys).index_fill(
            0, torch.tensor(1, device=target.device), False
        )
    return target.randn(queries, keys, dtype=torch.float64) if kind == "float" else None


each_mask = pytest.mark.parametrize("mask_kind", ["none", "boolean", "float"])


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_qk_scores(target, check):
    assert check(ah.qk_scores, leaves(target, (4, 3, 2), (2, 4, 2)))


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_aggregate_values(target, check):
    assert check(ah.aggregate_values, leaves(target, (4, 2, 3), (2, 3, 2)))


@each_mask
@pytest.mark.parametrize("causal", [False, True])
def test_masked_softmax(target, mask_kind, causal):
    softmax = partial(ah.masked_softmax, mask=mask_of(mask_kind, target, 4, 5), causal=causal)
    assert gradcheck(softmax, leaves(target, (2, 4, 5)))


@each_mask
@pytest.mark.parametrize("causal", [False, True])
def test_attention(target, mask_kind, causal):
    attend = partial(ah.attention, mask=mask_of(mask_kind, target, 3, 4), causal=causal)
    assert gradcheck(attend, leaves(target, (4, 3, 3), (2, 4, 3), (2, 4, 2)))


@pytest.mark.parametrize("bias_shape", [(4, 3, 5), (5,), (3, 1)], ids=str)
def test_attention_with_every_option_at_once(target, bias_shape):
    options = {"causal": True, "window": (1, 0), "keep_first": 1, "softcap": 2.0, "dropout_p": 0.3}
    options |= {"alibi_slopes": target.randn(4), "kv_lengths": target.tensor([4])}

    def attend(q, k, v, bias, sinks):
        return ah.attention(q, k, v, bias, sinks=sinks, return_lse=True, **options)

    with with_seeds(SEEDS):
        assert gradcheck(attend, leaves(target, (4, 3, 2), (2, 5, 2), (2, 5, 1), bias_shape, (4,)))


def test_attention_packed(target):
    offsets = target.tensor([0, 2, 2, 3]), target.tensor([0, 1, 2, 4])

    def attend(q, k, v):
        return ah.attention_packed(q, k, v, *offsets, return_lse=True)

    assert gradcheck(attend, leaves(target, (3, 2, 2), (4, 1, 2), (4, 1, 2)))


def test_attention_head(target):
    head = ah.AttentionHead(4, 3, causal=True, bias=True).to(target.device, torch.float64)
    names = [name for name, _ in head.named_parameters()]

    def run(x, *parameters):
        return torch.func.functional_call(head, dict(zip(names, parameters, strict=True)), x)

    assert gradcheck(run, leaves(target, (2, 5, 4), *(p.shape for p in head.parameters())))
