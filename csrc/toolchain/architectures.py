"""Lists of GPU architectures, written as in TORCH_CUDA_ARCH_LIST, and nvcc's flags for them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

OLDEST = 75
_NAMES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class Architecture(NamedTuple):
    number: int  # 86 for 8.6
    suffix: str = ""  # "a" or "f", for instructions that later GPUs lack
    with_ptx: bool = False  # the driver compiles PTX for any later GPU

    def __str__(self) -> str:
        return f"{self.number // 10}.{self.number % 10}{self.suffix}{'+PTX' * self.with_ptx}"


# sm_80 code also runs on sm_86 and sm_89, and its PTX on every later GPU.
FOR_ANY_LATER_GPU = Architecture(80, with_ptx=True)
DEFAULT = (Architecture(75), FOR_ANY_LATER_GPU, Architecture(90))


def parse(text: str) -> list[Architecture]:
    entries = ";".join(_NAMES.get(name, name) for name in re.findall(r"[^;,\s]+", text))
    found = []
    for entry in entries.split(";"):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries like 8.0+PTX")
        major, minor, suffix, with_ptx = match.groups()
        found.append(Architecture(int(major + minor), suffix, with_ptx is not None))
    return found


def of_gpus(numbers: Iterable[int]) -> list[Architecture]:
    """With PTX for the newest."""
    *older, newest = sorted(numbers)
    return [*map(Architecture, older), Architecture(newest, with_ptx=True)]


def buildable(wanted: Iterable[Architecture], known: set[int]) -> list[Architecture]:
    """Without those that are too old, and with PTX in place of those that nvcc does not know."""
    recent = (x for x in wanted if x.number >= OLDEST)
    return sorted({x if x.number in known else FOR_ANY_LATER_GPU for x in recent})


def target_name(architecture: str) -> str:
    """Hopper's own instructions exist only in sm_90a."""
    return "90a" if architecture == "90" else architecture


def gencode_flags(architectures: Iterable[Architecture]) -> list[str]:
    flags = set()
    for number, suffix, with_ptx in architectures:
        target = target_name(f"{number}{suffix}")
        flags.add(f"-gencode=arch=compute_{target},code=sm_{target}")
        if with_ptx:  # with a suffix, it would run on no later GPU
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    return sorted(flags)
