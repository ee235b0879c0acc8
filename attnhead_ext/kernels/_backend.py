"""The compiled kernels for a tensor's device."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import TypeVarTuple, Unpack

from attnhead_ext.kernels import _build, _families, _verdict
from attnhead_ext.kernels._build import extension as _C

CPU_INSTRUCTION_SETS = _C.Cpu.instruction_sets()  # fastest first

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_instruction_set = CPU_INSTRUCTION_SETS[0]
_override = os.environ.get(_families.KERNEL_VARIABLE) or None
_only_family: str | None = None
# By device and override. It never changes, so backward gets the kernels that forward got.
_passed_over: dict[tuple[int, str | None], dict[str, str]] = {}


@dataclass(slots=True)
class Backend:
    """Kernels that write into tensors which the caller allocates."""

    kernels: "_C.Cpu | _C.Cuda"
    cuda: "_C.Cuda | None" = None  # the same object, when it is a GPU's
    passed_over: Mapping[str, str] = field(default_factory=dict)  # families, each with its reason


def is_on_host(tensor: Tensor) -> bool:
    """Whether Python can read its elements without waiting for a device."""
    return tensor.is_cpu


def on_device(
    run: "Callable[[Backend, Unpack[_Arguments]], _Result]",
    tensor: Tensor,
    *arguments: Unpack[_Arguments],
) -> _Result:
    """Calls `run` with the tensor's Backend and the arguments."""
    if not tensor.is_cuda:
        return run(backend_for(tensor), *arguments)
    with torch.cuda.device(tensor.get_device()):
        return run(backend_for(tensor), *arguments)


def backend_for(tensor: Tensor) -> Backend:
    if not tensor.is_cuda:
        return _cpu_backend(_instruction_set, torch.get_num_threads())
    if _build.BUILD.nvcc is None:
        raise RuntimeError(
            f"the inputs are on {tensor.device}, but attnhead_ext was built without CUDA. "
            f"{_build.BUILD}"
        )
    device = tensor.get_device()
    stream = torch.cuda.current_stream(device).cuda_stream
    try:
        cuda = _C.Cuda(device, stream)
    except RuntimeError as error:  # such as a build for other GPUs, or for a newer driver
        raise RuntimeError(f"{error}. {_build.BUILD}") from None
    return cuda_backend(cuda, device)


@cache
def _cpu_backend(instruction_set: str, threads: int) -> Backend:
    return Backend(_C.Cpu(instruction_set, threads))


def cuda_backend(cuda: "_C.Cuda", device: int) -> Backend:
    if _only_family is not None:
        others = set(_families.FAMILIES) - {_only_family}
        return Backend(cuda, cuda, dict.fromkeys(others, f"{_only_family} is being checked"))
    if (device, _override) not in _passed_over:
        if _build.BUILD.nvcc and _build.BUILD.left_out and not _passed_over:
            warnings.warn(f"attnhead_ext: {_build.BUILD}", stacklevel=1)
        runnable = _families.runnable(cuda.has_tensor_cores(), cuda.has_warpgroups())
        reasons = _families.passed_over(_verdict.setup_of(device), runnable, _override)
        _passed_over[device, _override] = reasons
    return Backend(cuda, cuda, _passed_over[device, _override])


@contextmanager
def cuda_kernel(name: str | None) -> Iterator[None]:
    """As if the process had started with this value in KERNEL_VARIABLE."""
    global _override
    previous, _override = _override, name
    try:
        yield
    finally:
        _override = previous


@contextmanager
def only_family(name: str) -> Iterator[None]:
    """The whole process's CUDA calls run on this family or are refused, so it can be checked."""
    global _only_family
    previous, _only_family = _only_family, name
    try:
        yield
    finally:
        _only_family = previous


@contextmanager
def cpu_instruction_set(name: str) -> Iterator[None]:
    """Runs the whole process's CPU kernels on one instruction set, so that it can be checked."""
    global _instruction_set
    previous, _instruction_set = _instruction_set, name
    try:
        yield
    finally:
        _instruction_set = previous
