"""Where a test body runs, and the helpers that all of them share."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import attnhead_ext as ah
import emulator
from attnhead_ext._accuracy import measure_errors
from attnhead_ext._unfused import staged_attention
from attnhead_ext.ops import _backend

HALF_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*HALF_DTYPES, torch.float32, torch.float64]


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    instruction_set: str | None = None
    emulated_architecture: int | None = None

    def __str__(self):
        return self.name

    def activate(self):
        if self.emulated_architecture:
            return emulator.emulating(self.emulated_architecture)
        if self.instruction_set:
            return _backend.cpu_instruction_set(self.instruction_set)
        return nullcontext()

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=torch.float64).to(self.device, dtype)

    def bools(self, *shape, true_share=0.7):
        return (torch.rand(shape) < true_share).to(self.device)

    def qkv(self, queries, keys, dim, dtype, *, value_dim=None, heads=(2, 2), batch=()):
        value_dim = dim if value_dim is None else value_dim
        return [
            self.randn(*batch, heads[0], queries, dim, dtype=dtype),
            self.randn(*batch, heads[1], keys, dim, dtype=dtype),
            self.randn(*batch, heads[1], keys, value_dim, dtype=dtype),
        ]


def _emulated(architecture):
    target = Target(f"emulated-sm{architecture}", emulated_architecture=architecture)
    return pytest.param(target, marks=pytest.mark.emulated)


CPU_TARGETS = [
    Target(f"cpu-{name}", instruction_set=name) for name in _backend.CPU_INSTRUCTION_SETS
]
GPU_TARGETS = [
    pytest.param(Target("cuda", "cuda"), marks=pytest.mark.gpu)
] * torch.cuda.is_available()
CUDA_TARGETS = [*GPU_TARGETS, _emulated(80)]
TARGETS = CPU_TARGETS + CUDA_TARGETS
# sm_75 has no tensor-core kernels, and sm_86 has smaller tiles in backward.
EVERY_TARGET = [*TARGETS, _emulated(75), _emulated(86)]


def on(targets):
    """Runs a test on these targets instead of TARGETS."""
    return pytest.mark.parametrize("target", targets, indirect=True, ids=str)


def each_dtype(dtypes=DTYPES):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda d: str(d).removeprefix("torch."))


fused_and_staged = pytest.mark.parametrize(
    "attend", [ah.attention, staged_attention], ids=["fused", "staged"]
)


def assert_accurate(ours, reference, inputs, grad=None):
    """The value and every gradient meet the accuracy rule."""
    if grad is None:
        with torch.no_grad():
            grad = torch.randn_like(reference(*inputs))
    errors = measure_errors(ours, reference, inputs, grad)
    assert all(error.passed for error in errors), errors


def assert_attention_accurate(attend, inputs, grad=None, **options):
    assert_accurate(
        partial(attend, **options), partial(ah.reference.attention, **options), inputs, grad
    )
