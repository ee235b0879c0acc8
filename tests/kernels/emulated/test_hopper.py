"""The Hopper kernels' pipelines and schedule, and which calls they take."""

from functools import partial

import pytest
import torch

import attnhead_ext as ah
import emulator
from attnhead_ext._accuracy import value_and_gradients
from machine_code import short_name
from sequences import assert_packed_accurate, packed_qkv
from targets import Target, assert_attention_accurate

pytestmark = pytest.mark.emulated
HOST = Target("host")
each_order = pytest.mark.parametrize("order", emulator.ORDERS)
each_variant = pytest.mark.parametrize(
    ("dim", "options"),
    [(dim, options) for dim in (64, 128, 256) for options in ({}, {"softcap": 9.0})],
    ids=str,
)


def on_hopper(order="random"):
    return emulator.emulating(90, order, kernel="sm90")


def main_kernels(inputs, grad=None, **options):
    with emulator.counting() as launches:
        grad = torch.ones_like(inputs[0]) if grad is None else grad
        value_and_gradients(partial(ah.attention, **options), inputs, grad)
    return [short_name(launch.kernel) for launch in launches if launch.tensor_core_operations]


@pytest.mark.slow
@each_order
@each_variant
@pytest.mark.parametrize(("queries", "keys"), [(70, 1700), (1700, 70)], ids=["forward", "backward"])
def test_lengths_that_go_round_the_stages_many_times(order, dim, options, queries, keys):
    with on_hopper(order):
        inputs = HOST.qkv(queries, keys, dim, torch.float16, heads=(1, 1))
        assert_attention_accurate(ah.attention, inputs, **options)


@each_order
@each_variant
def test_many_more_tiles_than_multiprocessors(order, dim, options):
    """Of every kind: some have no live tile, some one, and some end inside their last."""
    inputs = HOST.qkv(200, 260, dim, torch.bfloat16, heads=(2, 1), batch=[4])
    lengths = torch.tensor([260, 0, 129, 7])
    with on_hopper(order), emulator.counting() as launches:
        assert_attention_accurate(ah.attention, inputs, causal=True, kv_lengths=lengths, **options)
    assert {x.blocks for x in launches if short_name(x.kernel).startswith("hopper_")} == {4}


@each_order
def test_packed_sequences_with_idle_slots(order):
    offsets = torch.tensor([0, 0, 300, 301, 301, 430, 440])
    with on_hopper(order):
        inputs = packed_qkv(HOST, 450, 450, 128, torch.float16)
        assert_packed_accurate(inputs, offsets, offsets, causal=True)


def test_heads_in_several_groups_of_the_schedule():
    """K and V count as 8 MiB a head, so the 7 heads go as 3, 3 and 1."""
    q = HOST.randn(7, 300, 64, dtype=torch.float16)
    k, v = torch.empty(2, 7, 32768, 64, dtype=torch.float16)
    k[:, :200], v[:, :200] = HOST.randn(2, 7, 200, 64)
    with on_hopper():
        out = ah.attention(q, k, v, kv_lengths=torch.tensor(200))
        assert torch.equal(out, ah.attention(q, k[:, :200], v[:, :200]))


def test_the_counter_is_ready_for_the_next_launch_of_a_call():
    """Batch dimensions that do not merge take a launch each."""
    q, k, v = HOST.qkv(20, 20, 8, torch.float16, heads=(3, 3), batch=(3, 3))
    with on_hopper():
        assert_attention_accurate(ah.attention, [q.transpose(0, 1), k, v])


def test_the_variable_chooses_them():
    inputs = HOST.qkv(20, 20, 64, torch.float16)
    with emulator.emulating(90):
        assert main_kernels(inputs) == ["fused_forward", "fused_backward"]
    with on_hopper():
        assert main_kernels(inputs) == ["hopper_forward", "hopper_backward"]


def test_asking_for_them_on_another_gpu_warns():
    with emulator.emulating(80, kernel="sm90"), pytest.warns(UserWarning, match="no Hopper"):
        assert main_kernels(HOST.qkv(20, 20, 64, torch.float16))[0] == "fused_forward"


def test_an_unknown_kernel_name():
    with (
        emulator.emulating(90, kernel="hopper"),
        pytest.raises(ValueError, match="ATTNHEAD_KERNEL"),
    ):
        ah.attention(*HOST.qkv(20, 20, 64, torch.float16))


def test_a_repeated_row_is_copied_for_tma_unless_it_is_in_a_cache():
    q, k, v = HOST.qkv(20, 20, 64, torch.float16, batch=[2])
    with on_hopper():
        one_row = k[..., :1, :].expand_as(k)
        assert main_kernels([q, one_row, v]) == ["hopper_forward", "hopper_backward"]
        assert_attention_accurate(ah.attention, [q, one_row, v])
        with emulator.counting() as launches:
            ah.attention(q, one_row, v, kv_lengths=torch.tensor(7))
        assert [short_name(launch.kernel) for launch in launches] == ["fused_forward"]
        assert main_kernels([q, k[:1], v[:1]], one_row) == ["hopper_forward", "hopper_backward"]
