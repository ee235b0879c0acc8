"""Attention's memory is linear in tokens."""

from functools import partial

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import value_and_gradients
from attnhead_ext.kernels import _blockwise
from machine import peak_memory
from targets import CUDA_TARGETS, each_dtype, on

MIB = 2**20


def test_peak_memory_sees_a_large_allocation():
    assert peak_memory(lambda: torch.ones(50 * MIB), torch.device("cpu")) > 190 * MIB


@pytest.mark.parametrize("masked", [False, True])
def test_20480_tokens_forward_and_backward_take_under_120_mib(masked):
    def step(tokens):
        *inputs, grad = (torch.randn(1, 1, tokens, 64) for _ in range(4))
        mask = torch.zeros(tokens, dtype=torch.float16).expand(tokens, tokens) if masked else None
        value_and_gradients(partial(ah.attention, mask=mask, causal=True), inputs, grad)

    step(64)  # torch loads modules at its first backward pass
    assert peak_memory(partial(step, 20480), torch.device("cpu")) < 120 * MIB


@on(CUDA_TARGETS)
@each_dtype([torch.float16, torch.float32])
def test_cuda_allocations_grow_with_tokens_and_not_their_square(target, dtype, monkeypatch):
    monkeypatch.setattr(_blockwise, "_SCORES_PER_BLOCK", 1)
    sizes, new_empty = [], torch.Tensor.new_empty

    def recorded(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        sizes.append(tensor.numel())
        return tensor

    def largest_allocation(tokens):
        inputs = target.qkv(tokens, tokens, 8, dtype, heads=(1, 1))
        value_and_gradients(ah.attention, inputs, inputs[0])
        return max(sizes)

    monkeypatch.setattr(torch.Tensor, "new_empty", recorded)
    assert 4 * largest_allocation(256) == largest_allocation(1024)
