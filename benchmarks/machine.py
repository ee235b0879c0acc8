"""Measurements of the machine itself: its peaks, and the memory that a call takes."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


def peak_loop(instruction_set: str, dtype: torch.dtype) -> Callable[[], float]:
    """A call that runs torch's threads at these kernels' peak, and returns the operations."""
    flags = {"avx2": ["-mavx2", "-mfma"], "portable": []}.get(instruction_set, ["-march=native"])
    in_pairs = (instruction_set, dtype) == ("avx512bf16", torch.bfloat16)
    spin_on = _peaks(*flags, *["-DIN_PAIRS"] * in_pairs).spin_on
    spin_on.restype = ctypes.c_double
    return lambda: float(spin_on(torch.get_num_threads()))


def read_loop(tensor: torch.Tensor) -> None:
    """Reads a contiguous tensor as fast as torch's CPU threads can."""
    place = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_long(tensor.nbytes)
    _peaks("-march=native").read_on(torch.get_num_threads(), *place)


@functools.cache
def _peaks(*flags: str) -> ctypes.CDLL:
    source = Path(__file__).parent / "cpu" / "peaks.cpp"
    flags += ("-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peaks.so")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def peak_memory(function: Callable[[], object], device: torch.device) -> int:
    """The most bytes in use during the call, beyond those in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    # Resident memory, which also counts the kernels' own scratch.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = _resident_high_water_mark()
    function()
    return _resident_high_water_mark() - before


def _resident_high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
