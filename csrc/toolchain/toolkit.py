"""Finding nvcc: an installed CUDA toolkit, or the one that NVIDIA ships as wheels."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

WHEELS_MAJOR = 13  # NVIDIA's wheels for CUDA 12 have no nvcc
_NVCC_WHEEL, _RUNTIME_WHEEL = "nvidia-cuda-nvcc", "nvidia-cuda-runtime"
_WHEELS = (_NVCC_WHEEL, _RUNTIME_WHEEL, "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-cccl")


@dataclass(frozen=True)
class CudaToolkit:
    nvcc: Path
    version: tuple[int, int]
    runtime: Path  # the folder with the CUDA runtime's include/ and lib/

    @property
    def root(self) -> Path:
        return self.nvcc.parents[1]

    @property
    def include_dir(self) -> Path:
        return self.runtime / "include"

    @property
    def library_dirs(self) -> list[Path]:
        """NVIDIA's installer uses lib64; its conda and pip packages use lib."""
        return [self.runtime / "lib64", self.runtime / "lib"]

    @property
    def flags(self) -> list[str]:
        """Debian's headers are in /usr/include, which must keep its place in the search order."""
        return [] if self.runtime == Path("/usr") else [f"-I{self.include_dir}"]

    def architectures(self) -> set[int]:
        listing = subprocess.check_output([self.nvcc, "--list-gpu-arch"], text=True)
        return {int(number) for number in re.findall(r"compute_(\d+)", listing)}

    def host_compiler_error(self) -> str | None:
        """Why nvcc cannot compile a small file with the host compiler that torch will give it."""
        host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cu")
            source.write_text("#include <cuda_bf16.h>\n#include <string>\n")
            command = [str(self.nvcc), *host, *self.flags, "-std=c++17", "-c", source.name]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode == 0:
            return None
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        return next((line for line in lines if "error" in line), lines[0]).strip()


def installed_toolkit() -> CudaToolkit | None:
    """The one in CUDA_HOME if that is set, else the one on PATH or in /usr/local/cuda."""
    home = os.environ.get("CUDA_HOME")
    search = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    nvcc = shutil.which("nvcc", path=search)
    return None if nvcc is None else _toolkit_of(Path(nvcc))


def toolkit_from_wheels() -> CudaToolkit | None:
    """pip may put the newest runtime beside nvcc, and the one that fits it beside torch."""
    for compiler in metadata.distributions(name=_NVCC_WHEEL):
        for runtime in metadata.distributions(name=_RUNTIME_WHEEL):
            version = _major_and_minor(compiler.version)
            if _major_and_minor(runtime.version) == version:
                folder = f"nvidia/cu{version[0]}"
                nvcc = Path(str(compiler.locate_file(f"{folder}/bin/nvcc")))
                return CudaToolkit(nvcc, version, Path(str(runtime.locate_file(folder))))
    return None


def wheel_requirements() -> list[str]:
    """All of one release. pip allows only that of the runtime which torch has brought along."""
    present = (_major_and_minor(x.version) for x in metadata.distributions(name=_RUNTIME_WHEEL))
    major, minor = next((x for x in present if x[0] >= WHEELS_MAJOR), (WHEELS_MAJOR, 0))
    return [f"{name}=={major}.{minor}.*" for name in _WHEELS]


def _toolkit_of(found: Path) -> CudaToolkit:
    """What was found may be a wrapper script. The real nvcc names its own folders in a dry run."""
    banner = subprocess.check_output([found, "--version"], text=True)
    command = [str(found), "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True).stderr
    here = re.search(r"^#\$ _HERE_=(.+)$", steps, re.MULTILINE)
    nvcc = (Path(here[1], "nvcc") if here else found).resolve()
    headers = re.search(r'^#\$ INCLUDES="-I(.+?)"', steps, re.MULTILINE)
    runtime = Path(headers[1]).resolve().parent if headers else found.resolve().parents[1]
    return CudaToolkit(nvcc, _major_and_minor(banner.partition("release ")[2]), runtime)


def _major_and_minor(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)
