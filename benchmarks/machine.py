"""Measurements of the machine itself: its arithmetic peak, and the memory that a call takes."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


@functools.cache
def fma_loop() -> Callable[[], float]:
    """A call that runs torch's CPU threads at their float32 peak, and returns the operations."""
    source = Path(__file__).with_name("fma_peak.cpp")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "fma_peak.so")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        spin_on = ctypes.CDLL(str(library)).spin_on
    spin_on.restype = ctypes.c_double
    return functools.partial(spin_on, torch.get_num_threads())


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
