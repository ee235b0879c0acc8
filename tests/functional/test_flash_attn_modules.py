"""The modules that programs import from flash-attn beside its functions."""

import pytest
import torch
from torch.testing import assert_close

from attnhead_ext import flash_attn
from attnhead_ext.flash_attn import bert_padding, flash_attn_func, flash_attn_varlen_func
from attnhead_ext.flash_attn import flash_attn_interface as interface

MASK = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]])


@pytest.mark.parametrize("dtype", [torch.long, torch.bool])
def test_unpadding_and_padding_again(dtype):
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    tokens, places, offsets, longest, used = bert_padding.unpad_input(x, MASK.to(dtype))
    assert (places.tolist(), longest) == ([1, 2, 8, 9, 11], 3)
    assert_close((offsets, used), (torch.tensor([0, 2, 2, 5]).int(), torch.tensor([2, 0, 3]).int()))
    padded = bert_padding.pad_input(tokens, places, 3, 4)
    assert torch.equal(padded, x * MASK[..., None, None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0, 0], MASK.float())


def test_unused_tokens_are_kept_and_not_counted():
    unused = torch.tensor([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, places, offsets, _, used = bert_padding.unpad_input(torch.ones(3, 4, 1), MASK, unused)
    assert [x.tolist() for x in (places, offsets, used)] == [
        [1, 2, 3, 4, 8, 9, 11],
        [0, 3, 4, 7],
        [2, 0, 3],
    ]
    with pytest.raises(ValueError, match=r"must have the \[batch, seqlen\]"):
        bert_padding.unpad_input(torch.ones(4, 3, 1), MASK)


def test_rows_of_several_sequences():
    x, lengths = torch.arange(8).view(2, 4, 1), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, places, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert tokens[:, 0].tolist() == places.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (offsets.tolist(), longest) == ([0, 1, 3, 7], 4)


def test_the_residual_passes_gradients_on():
    x = torch.ones(3, 1, requires_grad=True)
    chosen, whole = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (5 * chosen.sum() + whole.sum()).backward()
    assert x.grad.tolist() == [[1], [1], [6]]


def test_the_interface_has_every_function():
    for name in {*flash_attn.__all__} - {"bert_padding", "flash_attn_interface"}:
        assert getattr(interface, name) is getattr(flash_attn, name)


def inputs():
    *qkv, grad = torch.randn(4, 2, 12, 2, 8, dtype=torch.float64)
    return [x.requires_grad_() for x in qkv], grad


def test_the_passes_make_ring_attention():
    (q, k, v), grad = inputs()
    options = (0.0, None, False, -1, -1, 2.0, None)
    halves = [*zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    outs, lses, _, _ = zip(
        *(interface._flash_attn_forward(q, *x, *options, False) for x in halves), strict=True
    )
    lse = torch.logaddexp(*lses)
    out = sum(x * (own - lse).exp().mT[..., None] for x, own in zip(outs, lses, strict=True))
    found = [[torch.empty_like(x) for x in (q, *half)] for half in halves]
    for half, grads in zip(halves, found, strict=True):
        dots = interface._flash_attn_backward(grad, q, *half, out, lse, *grads, *options, False)

    expected = flash_attn_func(q, k, v, softcap=2.0)
    assert_close((out, dots), (expected, (grad * expected).sum(-1).mT))
    dq, dk, dv = zip(*found, strict=True)
    assert_close(
        (sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)),
        torch.autograd.grad(expected, (q, k, v), grad),
    )


def test_packed_passes_repeat_their_dropout():
    qkv, grad = inputs()
    qkv, grad = [x.flatten(0, 1) for x in qkv], grad.flatten(0, 1)
    packing, slopes = (torch.tensor([0, 9, 24]), torch.tensor([0, 5, 24]), 15, 19), torch.rand(2)
    options = (0.4, 0.3, True, -1, -1, 0.0, slopes)
    torch.manual_seed(1)
    out, lse, _, state = interface._flash_attn_varlen_forward(*qkv, *packing, *options)
    grads = [torch.empty_like(x) for x in qkv]
    given = (grad, *qkv, out, lse, *grads, *packing, *options, False)
    interface._flash_attn_varlen_backward(*given, state)

    torch.manual_seed(1)
    expected = flash_attn_varlen_func(*qkv, *packing, 0.4, 0.3, True, alibi_slopes=slopes)
    assert_close((out, *grads), (expected, *torch.autograd.grad(expected, qkv, grad)))
    with pytest.raises(ValueError, match="rng_state"):
        interface._flash_attn_varlen_backward(*given)
