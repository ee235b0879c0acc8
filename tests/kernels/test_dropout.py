"""Dropout keeps the same weights everywhere, at the right rate, and follows torch's generator."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnhead_ext as ah
from attnhead_ext import _dropout
from attnhead_ext._accuracy import value_and_gradients
from targets import SEEDS, assert_attention_accurate, each_dtype, with_seeds


def weights(target, dropout_p, dtype=torch.float32, attend=ah.attention, shape=(2, 2, 100)):
    """With equal scores and V the identity, the output is the pattern after dropout."""
    q = torch.zeros(*shape, 8, dtype=dtype, device=target.device)
    v = torch.eye(200, dtype=dtype, device=target.device).expand(*shape[:-1], -1, -1)
    return attend(q, v[..., :8], v, dropout_p=dropout_p)


def test_the_generator_gives_philoxs_published_answer():
    zero = torch.tensor(0)
    words = [int(word) for word in _dropout.philox(zero, zero, zero)]
    assert words == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


@each_dtype()
def test_every_back_end_keeps_the_references_weights(target, dtype):
    with with_seeds(SEEDS):
        kept = weights(target, 0.3, dtype) != 0
    assert torch.equal(kept.cpu(), _dropout.kept(SEEDS[0, :4].view(2, 2), 0.3, 100, 200))


def test_batch_dimensions_that_do_not_merge_have_their_own_masks(target):
    q, k, v = target.qkv(20, 40, 8, torch.float16, batch=(3, 2))
    assert_attention_accurate(
        ah.attention, [q.transpose(0, 1), k[0, :, None], v[:, 0]], dropout_p=0.5
    )


@each_dtype()
@pytest.mark.parametrize("dropout_p", [1e-9, 0.1, 0.9, 1])
def test_values_and_gradients(target, dtype, dropout_p):
    inputs = target.qkv(113, 203, 16, dtype, heads=(2, 1))
    assert_attention_accurate(ah.attention, inputs, dropout_p=dropout_p, causal=True)


@each_dtype()
def test_rows_with_one_key_add_no_rounding_error_to_the_gradients(target, dtype):
    inputs = target.qkv(500, 1, 64, dtype, heads=(1, 1))
    assert_attention_accurate(ah.attention, inputs, dropout_p=0.1)


@pytest.mark.parametrize("dropout_p", [1e-6, 0.003, 0.1, 0.5, 0.97])
def test_the_rate(dropout_p):
    """The smallest is a fifteenth of the step of 16 bits. Within 5 standard deviations."""
    count = 0
    for _ in range(8 if dropout_p > 1e-3 else 400):
        q, v = torch.zeros(64, 64, 1), torch.eye(64).expand(64, 64, 64)
        count += (ah.attention(q, q, v, dropout_p=dropout_p) == 0).sum().item()
    draws = (8 if dropout_p > 1e-3 else 400) * 64**3
    assert abs(count - draws * dropout_p) < 5 * (draws * dropout_p * (1 - dropout_p)) ** 0.5


def test_neighbours_are_independent():
    signs = _dropout.kept(SEEDS[:2], 0.5, 256, 256).double() * 2 - 1
    for dim, shift in [(0, 1), (1, 1), (2, 1), (2, 8), (3, 1), (3, 2), (3, 8), (3, 32)]:
        assert (signs * signs.roll(shift, dim)).mean().abs() < 5 * (2 / signs.numel()) ** 0.5


@pytest.mark.parametrize("attend", [ah.attention, ah.scaled_dot_product_attention])
def test_each_call_is_new_and_manual_seed_repeats_it(target, attend):
    runs = []
    for function in (attend, attend, ah.reference.attention):
        torch.manual_seed(5)
        runs.append([weights(target, 0.5, attend=function) != 0 for _ in range(2)])
    assert not torch.equal(*runs[0])
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


def test_a_rate_of_zero_leaves_the_generator_alone():
    x = torch.randn(2, 5, 8)
    before = torch.get_rng_state()
    ah.attention(x, x, x, dropout_p=0)
    assert torch.equal(torch.get_rng_state(), before)


def twice(q, k, v):
    return torch.stack([ah.attention(q, k, v, dropout_p=0.5) for _ in range(2)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(target, reentrant):
    inputs, grad, grads = target.qkv(40, 50, 8, torch.float32), target.randn(2, 2, 40, 8), []
    for function in (twice, partial(checkpoint, twice, use_reentrant=reentrant)):
        leaves = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        function(*leaves).backward(grad)
        grads.append([leaf.grad for leaf in leaves])
    assert all(map(torch.equal, *grads))


def test_compiled_calls_have_their_own_masks_and_backward_uses_them():
    q, k, v = torch.randn(3, 2, 40, 8)
    compiled, grad = torch.compile(twice, backend="aot_eager"), torch.randn(2, 2, 40, 8)
    out, _, _, grad_v = value_and_gradients(compiled, [q, k, v], grad)
    assert not torch.equal(*out)
    assert not torch.equal(out, compiled(q, k, v))
    # The output is linear in V.
    torch.testing.assert_close((grad_v * v).sum(), (out * grad).sum(), atol=1e-4, rtol=1e-4)
