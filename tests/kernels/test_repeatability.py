"""Gradients are the same bit for bit: on the CPU always, and on a GPU when torch is asked."""

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import value_and_gradients
from targets import (
    CPU_TARGETS,
    SEEDS,
    assert_attention_accurate,
    cpu_threads,
    deterministic,
    on,
    with_options,
    with_seeds,
)


def assert_right_and_repeatable(inputs, runs, **options):
    assert_attention_accurate(ah.attention, inputs, **options)
    attend, leaves = with_options(ah.attention, inputs, options)
    grad = torch.randn_like(inputs[0])
    with with_seeds(SEEDS):
        first, *others = (value_and_gradients(attend, leaves, grad) for _ in range(runs))
    for other in others:
        assert all(map(torch.equal, first, other))


@pytest.mark.parametrize("general", [False, True], ids=["plain", "bias, sinks and dropout"])
def test_deterministic_mode_gives_the_same_bits_50_times(target, general):
    options = {"mask": target.randn(20, 400), "sinks": target.randn(2), "dropout_p": 0.1}
    inputs = target.qkv(20, 400, 16, torch.float16, heads=(2, 1))
    with deterministic():
        assert_right_and_repeatable(inputs, runs=50, **options if general else {})


@on(CPU_TARGETS)
@pytest.mark.parametrize("threads", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("heads", [(1, 1), (6, 2), (5, 5)], ids=str)
def test_any_thread_count(target, threads, heads):
    with cpu_threads(threads):
        inputs = target.qkv(700, 800, 16, torch.float32, heads=heads)
        assert_right_and_repeatable(inputs, runs=3, causal=True)


@on(CPU_TARGETS)
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("shape", [(300, 400), (4, 300, 400), (2, 1, 300, 400), (400,)], ids=str)
def test_threads_that_add_to_one_bias(target, threads, shape):
    with cpu_threads(threads):
        inputs = target.qkv(300, 400, 8, torch.float32, heads=(4, 2), batch=[2])
        assert_right_and_repeatable(inputs, runs=5, mask=target.randn(*shape), window=(150, 20))
