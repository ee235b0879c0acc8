"""Sources, flags and GPU architectures. setup.py and the emulator's build both read them here."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

CSRC = Path(__file__).resolve().parent

# Fused multiply-adds are written out, so that forward and backward round scores the same way.
# Python's own flags have -fwrapv, which keeps the compiler from simplifying loops' addresses.
CXX_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fno-wrapv",
    "-ffp-contract=off",
    "-fopenmp",
    "-fvisibility=hidden",
]
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fvisibility=hidden"]
# Another row of the Hopper kernels' table, for timing it. See cuda/sm90/tuning.h.
if _choice := os.environ.get("ATTNHEAD_SM90_CHOICE"):
    NVCC_FLAGS.append(f"-DATTNHEAD_SM90_CHOICE={int(_choice)}")
CUDA_MACRO = "ATTNHEAD_WITH_CUDA"

# sm_80 code also runs on sm_86 and sm_89, and its PTX on every later card.
DEFAULT_ARCHITECTURES = "7.5;8.0+PTX;9.0"
_OLDEST_ARCHITECTURE = 75
_ARCHITECTURE_NAMES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def sources(with_cuda: bool) -> list[Path]:
    found = sorted(path for path in CSRC.rglob("*") if path.suffix in (".cpp", ".cu"))
    return [path for path in found if with_cuda or "cuda" not in str(path.relative_to(CSRC))]


@dataclass(frozen=True)
class CudaToolkit:
    root: Path

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"

    @property
    def library_dirs(self) -> list[Path]:
        """NVIDIA's installer uses lib64; its conda and pip packages use lib."""
        return [self.root / "lib64", self.root / "lib"]

    def architectures(self) -> set[int]:
        listing = subprocess.check_output([self.nvcc, "--list-gpu-arch"], text=True)
        return {int(number) for number in re.findall(r"compute_(\d+)", listing)}


def find_cuda() -> CudaToolkit | None:
    """The toolkit in CUDA_HOME if that is set, else the one on PATH or in /usr/local/cuda."""
    home = os.environ.get("CUDA_HOME")
    search = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    nvcc = shutil.which("nvcc", path=search)
    if nvcc is None:
        return None
    # What was found may be a wrapper script. The real nvcc names its own folder.
    plan = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=True
    )
    here = re.findall(r"^#\$ _HERE_=(.+)$", plan.stderr, re.MULTILINE)[0]
    return CudaToolkit(Path(here).resolve().parent)


def wanted_architectures(toolkit: CudaToolkit) -> str:
    """TORCH_CUDA_ARCH_LIST if set, else the visible GPUs, else the default list."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if requested not in ("", "native"):
        return requested
    gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    if gpus and {10 * major + minor for major, minor in gpus} <= toolkit.architectures():
        return ";".join(f"{major}.{minor}" for major, minor in sorted(gpus)) + "+PTX"
    return DEFAULT_ARCHITECTURES


def target_name(architecture: str) -> str:
    """Hopper's own instructions exist only in sm_90a."""
    return "90a" if architecture == "90" else architecture


def gencode_flags(architectures: str) -> list[str]:
    """nvcc's flags for a list written as TORCH_CUDA_ARCH_LIST is."""
    entries = re.findall(r"[^;,\s]+", architectures)
    flags = set()
    for entry in ";".join(_ARCHITECTURE_NAMES.get(name, name) for name in entries).split(";"):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries like 8.0+PTX")
        major, minor, suffix, with_ptx = match.groups()
        number = major + minor
        if int(number) < _OLDEST_ARCHITECTURE:
            continue  # container images often preset a list that begins with older cards
        target = target_name(number + suffix)
        flags.add(f"-gencode=arch=compute_{target},code=sm_{target}")
        if with_ptx:  # with a suffix, it would run on no later card
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        raise ValueError(f"the kernels need architecture 7.5 or later, and got {architectures!r}")
    return sorted(flags)
