"""The emulator's tensor cores round as real ones do, and float32 is accurate all the same."""

import re
import struct

import pytest
import torch

import attnhead_ext as ah
import emulator
from machine_code import short_name
from targets import Target, assert_attention_accurate

pytestmark = pytest.mark.emulated
HOST = Target("host")

# Every lane holds the same operands. The first half of the depth has `left`, the second zeros, and
# the right operand is ones.
ONE_MMA = """.version 8.0
.target sm_80
.entry one_mma(.param .u64 tensor) {{
.reg .b32 left, zero, ones, sum, x, y, z; .reg .b64 at;
ld.param.u64 at, [tensor]; ld.global.v2.b32 {{sum, left}}, [at];
mov.b32 zero, 0; mov.b32 ones, {ones};
mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32
    {{sum, x, y, z}}, {{left, left, zero, zero}}, {{ones, ones}}, {{sum, sum, sum, sum}};
st.global.b32 [at], sum;
}}"""


def add_on_tensor_core(kind, start, total):
    """start + total, where the total comes in equal terms: 4 of TF32, or 8 of bfloat16."""
    tensor = torch.tensor([start, total / 4])
    if kind == "bf16":
        tensor[1:].view(torch.bfloat16).fill_(total / 8)
    shape, ones = ("m16n8k8", 0x3F800000) if kind == "tf32" else ("m16n8k16", 0x3F803F80)
    ptx = ONE_MMA.format(kind=kind, shape=shape, ones=ones)
    emulator.launch_ptx(ptx, [struct.pack("P", tensor.data_ptr())], [tensor], architecture=80)
    return tensor[0].item()


@pytest.mark.parametrize("kind", ["tf32", "bf16"])
def test_sums_are_truncated(kind):
    ulp, terms = 2.0**-23, 4 if kind == "tf32" else 8
    # Each term keeps one bit below the sum's last, and what is smaller is lost.
    assert add_on_tensor_core(kind, 1, terms * ulp / 2) == 1 + terms * ulp / 2
    assert add_on_tensor_core(kind, 1, terms * ulp / 4) == 1
    assert add_on_tensor_core(kind, -1, -terms * ulp * 0.75) == -1 - terms * ulp / 2
    # The exact sum is 2 + 1.5 of the last bits that it has there. To nearest that would be 2.
    assert add_on_tensor_core(kind, 1 + 3 * ulp, 1) == 2 + 2 * ulp
    assert add_on_tensor_core(kind, -1 - 3 * ulp, -1) == -2 - 2 * ulp
    assert add_on_tensor_core(kind, 1, torch.inf) == torch.inf


def test_tf32_has_11_bits():
    assert add_on_tensor_core("tf32", 0, 4 * (1 + 2**-10 + 2**-11)) == 4 * (1 + 2**-10)


def long_positive_sums(queries, keys):
    """Truncation errors all have one sign here, so they would add up."""
    q, k, v = HOST.qkv(queries, keys, 16, torch.float32, heads=(1, 1))
    return [q / 4, k, v.abs() + 3], torch.rand(1, queries, 16) + 1


@pytest.mark.parametrize(("queries", "keys"), [(1, 16384), (20, 8192), (8192, 20)])
def test_long_float32_sums_do_not_shrink(queries, keys):
    with emulator.emulating(80), emulator.counting() as launches:
        assert_attention_accurate(ah.attention, *long_positive_sums(queries, keys))
    assert not any(short_name(launch.kernel) == "product" for launch in launches)


@pytest.mark.parametrize("size", [1e-20, 1, 6, 1e15])
def test_float32_of_any_size(size):
    q, k, v = HOST.qkv(70, 90, 128, torch.float32)
    inputs = [q * size, k * size, v] if size == 6 else [q * size, k / size, v * size]
    with emulator.emulating(80):
        assert_attention_accurate(ah.attention, inputs, causal=True)


def test_one_tf32_product_would_not_do():
    inputs = HOST.qkv(20, 40, 64, torch.float32)
    with emulator.emulating(80):
        with emulator.counting() as launches:
            ah.attention(*inputs)
        kernel = launches[0].kernel
        rest = r"sub\.rn\.f32\s+(%\w+),.*;"  # of a value, beside its nearest TF32
        faulty, changes = re.subn(rest, r"mov.b32 \1, 0;", emulator.kernel_ptx(80)[kernel])
        assert changes > 0
        with emulator.replacing(kernel, faulty), pytest.raises(AssertionError, match="off by"):
            assert_attention_accurate(ah.attention, inputs, trains=False)
