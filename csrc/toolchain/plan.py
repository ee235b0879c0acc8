"""What this machine gets: CUDA kernels, a CPU-only build, or an error before anything compiles.

docs/building.md has the same cases as a table.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from toolchain import architectures, flags
from toolchain.architectures import Architecture
from toolchain.driver import Driver, find_driver
from toolchain.toolkit import (
    WHEELS_MAJOR,
    CudaToolkit,
    installed_toolkit,
    toolkit_from_wheels,
    wheel_requirements,
)

_OLDEST_NVCC = (12, 0)
_CPU_ONLY = "For the CPU kernels alone, set CUDA_HOME to an empty folder."


class BuildError(Exception):
    """The message has the cause and the way out."""


@dataclass(frozen=True)
class Plan:
    cuda: CudaToolkit | None = None
    architectures: tuple[Architecture, ...] = ()
    left_out: str = ""  # what is missing from the build, why, and what to do about it

    def record(self) -> str:
        """What the package remembers of its build, as JSON."""
        facts = {
            "nvcc": self.cuda and _dotted(self.cuda.version),
            "architectures": list(map(str, self.architectures)),
            "left_out": self.left_out,
        }
        # Builds of the same code with the same nvcc and flags share the results of a check.
        digest = hashlib.sha256(repr((facts, flags.NVCC_FLAGS)).encode())
        for path in flags.sources(with_cuda=True, suffixes=(".cpp", ".cu", ".h", ".cuh")):
            digest.update(path.read_bytes())
        return json.dumps({"id": digest.hexdigest()[:16], **facts})


def usable_toolkit() -> CudaToolkit | None:
    """An installed toolkit that is new enough, or else NVIDIA's wheels if the driver takes them."""
    if _wants_cpu_only():
        return None
    installed = installed_toolkit()
    if installed is not None and installed.version >= _OLDEST_NVCC:
        return installed
    driver = find_driver()
    return toolkit_from_wheels() if driver is None or _takes_wheels(driver) else None


def build_requirements() -> list[str]:
    """What pip must add to its isolated build."""
    driver = find_driver()
    if driver is None or _wants_cpu_only() or not _takes_wheels(driver):
        return []
    return wheel_requirements() if usable_toolkit() is None else []


def plan_build() -> Plan:
    cuda, driver = usable_toolkit(), find_driver()
    if cuda is None:
        return Plan(left_out=f"The CUDA kernels were not built: {_why_no_toolkit(driver)}")
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if requested not in ("", "native"):
        wanted = _requested(requested)
    elif driver is None:
        wanted = list(architectures.DEFAULT)
    elif _has_only_old_gpus(driver):
        return Plan(left_out=f"The CUDA kernels were not built: {_too_old(driver)}")
    else:
        _require_driver_runs(cuda, driver)
        gpus = driver.architectures
        wanted = architectures.of_gpus(gpus) if gpus else list(architectures.DEFAULT)
    _require_host_compiler(cuda)
    known = cuda.architectures()
    return Plan(cuda, tuple(architectures.buildable(wanted, known)), _gaps(wanted, known, cuda))


def _wants_cpu_only() -> bool:
    home = os.environ.get("CUDA_HOME")
    return bool(home and Path(home).is_dir() and not any(Path(home).iterdir()))


def _takes_wheels(driver: Driver) -> bool:
    return driver.cuda[0] >= WHEELS_MAJOR and not _has_only_old_gpus(driver)


def _has_only_old_gpus(driver: Driver) -> bool:
    return bool(driver.architectures) and max(driver.architectures) < architectures.OLDEST


def _too_old(driver: Driver) -> str:
    newest = Architecture(max(driver.architectures))
    return f"they need a GPU of architecture 7.5 or later, and this machine's is {newest}."


def _why_no_toolkit(driver: Driver | None) -> str:
    if _wants_cpu_only():
        return "CUDA_HOME was an empty folder. Unset it, and install again."
    if driver is not None and _has_only_old_gpus(driver):
        return _too_old(driver)
    installed, home = installed_toolkit(), os.environ.get("CUDA_HOME")
    if installed is not None:
        cause = f"{installed.nvcc} is for CUDA {_dotted(installed.version)}, and they need 12.0"
    else:
        cause = f"nvcc was not found in CUDA_HOME, {home}" if home else "nvcc was not found"
    if driver is None:
        return f"{cause}, and there was no NVIDIA driver. Install again on a machine with a GPU."
    if _takes_wheels(driver):  # so the build was not isolated
        wheels = " ".join(f"'{requirement}'" for requirement in wheel_requirements())
        return f"{cause}. Run `pip install {wheels}`, and install again."
    return (
        f"{cause}. The driver takes CUDA {_dotted(driver.cuda)}, and pip has nvcc only from "
        f"CUDA {WHEELS_MAJOR} on. {_way_to_a_toolkit(driver)}"
    )


def _way_to_a_toolkit(driver: Driver) -> str:
    if driver.cuda < _OLDEST_NVCC:
        return "Update the driver, and install again."
    version = _dotted(driver.cuda)
    return (
        f"Update the driver, or set CUDA_HOME to a toolkit for CUDA {version}, such as that of "
        f"`conda install -c conda-forge cuda-nvcc-impl={version}`. Then install again."
    )


def _requested(text: str) -> list[Architecture]:
    try:
        wanted = architectures.parse(text)
    except ValueError as error:
        raise BuildError(error) from None
    # Some entries may be too old: container images often preset a list that begins with them.
    if all(x.number < architectures.OLDEST for x in wanted):
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is {text!r}, and the kernels need 7.5 or later")
    return wanted


def _require_driver_runs(cuda: CudaToolkit, driver: Driver) -> None:
    """A driver runs machine code from any toolkit of its own major version."""
    if cuda.version[0] > driver.cuda[0]:
        raise BuildError(
            f"{cuda.nvcc} is for CUDA {_dotted(cuda.version)}, which this machine's driver cannot "
            f"run: it takes CUDA {_dotted(driver.cuda)}. {_way_to_a_toolkit(driver)} To build for "
            f"another machine, name its GPU in TORCH_CUDA_ARCH_LIST. {_CPU_ONLY}"
        )


def _require_host_compiler(cuda: CudaToolkit) -> None:
    if (error := cuda.host_compiler_error()) is not None:
        raise BuildError(
            f"nvcc {_dotted(cuda.version)} does not work with the host compiler, "
            f"{os.environ.get('CC') or 'gcc'}:\n  {error}\nName one that it supports, as in "
            f"`CC=gcc-12 CXX=g++-12 pip install .`, or set CUDA_HOME to a newer toolkit. "
            f"{_CPU_ONLY}"
        )


def _gaps(wanted: list[Architecture], known: set[int], cuda: CudaToolkit) -> str:
    numbers = sorted({x.number for x in wanted})
    old = [str(Architecture(x)) for x in numbers if x < architectures.OLDEST]
    new = [str(Architecture(x)) for x in numbers if x >= architectures.OLDEST and x not in known]
    gaps = []
    if old:
        gaps.append(f"Architecture {', '.join(old)} was left out: the kernels need 7.5 or later.")
    if new:
        gaps.append(
            f"nvcc {_dotted(cuda.version)} does not know architecture {', '.join(new)}, so the "
            "driver compiles the kernels for it at their first use. A newer toolkit spares that."
        )
    return " ".join(gaps)


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
