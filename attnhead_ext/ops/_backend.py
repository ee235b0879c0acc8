"""The compiled kernels for a tensor's device. No other module imports the extension."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

try:
    import attnhead_ext._C as _C
except ModuleNotFoundError as error:
    raise ImportError(
        f"{Path(__file__).parents[1]} holds attnhead_ext's source but not its compiled kernels. "
        "Python started in the checkout finds this folder before the installed package. "
        "Start it in another folder, or build in place with `pip install -e .`"
    ) from error

MAX_LENGTH = _C.max_length
MAX_HEAD_DIM = _C.max_head_dim
MASK_CELL = _C.mask_cell  # the queries and keys that one byte of a mask's summary covers
BUILT_WITH_CUDA = hasattr(_C, "Cuda")
CPU_INSTRUCTION_SETS = _C.Cpu.instruction_sets()  # fastest first

KERNEL_VARIABLE = "ATTNHEAD_KERNEL"

_instruction_set = CPU_INSTRUCTION_SETS[0]
# The Hopper kernels wait to be asked for, until they have passed on a real card.
_cuda_kernel = os.environ.get(KERNEL_VARIABLE) or "sm80"


@dataclass(slots=True)
class Backend:
    """Kernels that write into tensors which the caller allocates."""

    kernels: "_C.Cpu | _C.Cuda"
    cuda: "_C.Cuda | None" = None  # the same object, when it is a GPU's
    export: Callable[[Tensor], Any] | None = None  # for the emulator, which relabels CPU tensors
    hopper: bool = False  # whether the fused kernels are those of sm_90

    def handles(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        if self.export is None:
            return tensors
        return tuple(None if tensor is None else self.export(tensor) for tensor in tensors)


def backend_for(tensor: Tensor) -> Backend:
    if not tensor.is_cuda:
        return _cpu_backend(_instruction_set, torch.get_num_threads())
    if not BUILT_WITH_CUDA:
        raise RuntimeError(
            f"the inputs are on {tensor.device}, but attnhead_ext was built without CUDA. "
            "Put nvcc on PATH or set CUDA_HOME, then run `pip install .` in its checkout again"
        )
    device = tensor.get_device()
    return cuda_backend(_C.Cuda(device, torch.cuda.current_stream(device).cuda_stream))


@cache
def _cpu_backend(instruction_set: str, threads: int) -> Backend:
    return Backend(_C.Cpu(instruction_set, threads))


def cuda_backend(cuda: "_C.Cuda") -> Backend:
    if _cuda_kernel == "sm80":
        return Backend(cuda, cuda)
    if _cuda_kernel != "sm90":
        raise ValueError(f"{KERNEL_VARIABLE} is {_cuda_kernel!r}, and must be sm80 or sm90")
    if not cuda.has_warpgroups():
        warnings.warn(
            f"{KERNEL_VARIABLE} is sm90, but this GPU is no Hopper or attnhead_ext was built "
            "without architecture 9.0, so the usual kernels run",
            stacklevel=1,
        )
    return Backend(cuda, cuda, hopper=cuda.has_warpgroups())


@contextmanager
def cuda_kernel(name: str) -> Iterator[None]:
    """As if the process had started with this value in KERNEL_VARIABLE."""
    global _cuda_kernel
    previous, _cuda_kernel = _cuda_kernel, name
    try:
        yield
    finally:
        _cuda_kernel = previous


@contextmanager
def cpu_instruction_set(name: str) -> Iterator[None]:
    """Runs the whole process's CPU kernels on one instruction set, so that it can be checked."""
    global _instruction_set
    previous, _instruction_set = _instruction_set, name
    try:
        yield
    finally:
        _instruction_set = previous


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
