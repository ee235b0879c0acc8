"""The NVIDIA driver and its GPUs.

The driver is asked directly. The torch in pip's isolated build may be for a newer CUDA than the
driver takes, and then raises as soon as it is asked about a GPU.
"""

import ctypes
from dataclasses import dataclass

_SUCCESS = 0
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # the newest CUDA that it takes
    architectures: tuple[int, ...] = ()  # of the visible GPUs, such as 86


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        """0 if the driver has no answer, as the stub in a toolkit has none."""
        answer = ctypes.c_int()
        status = getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value if status == _SUCCESS else 0

    version = ask("cuDriverGetVersion")
    if version == 0:
        return None
    count = ask("cuDeviceGetCount") if library.cuInit(0) == _SUCCESS else 0
    architectures = {
        10 * ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        + ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        for device in (ask("cuDeviceGet", index) for index in range(count))
    }
    return Driver((version // 1000, version % 1000 // 10), tuple(sorted(architectures)))
