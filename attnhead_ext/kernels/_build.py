"""The compiled extension, and what it remembers of its build. No other module imports it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

try:
    import attnhead_ext._C as extension
except ModuleNotFoundError as error:
    raise ImportError(
        f"{Path(__file__).parents[1]} holds attnhead_ext's source but not its compiled kernels. "
        "Python started in the checkout finds this folder before the installed package. "
        "Start it in another folder, or build in place with `pip install -e .`"
    ) from error

__all__ = ["BUILD", "Build", "are_canonical", "extension", "is_chunked", "suits_tma", "survey"]

are_canonical = extension.are_canonical
survey = extension.survey
is_chunked = extension.is_chunked
suits_tma = extension.suits_tma


@dataclass(frozen=True)
class Build:
    """csrc/toolchain/plan.py writes this. pip hides a build's own messages."""

    id: str  # changes with the kernels' source, nvcc and its flags
    nvcc: str | None  # its version, or None in a CPU-only build
    architectures: list[str]
    left_out: str  # what is missing, why, and what to do about it; empty if nothing is

    def has_machine_code_for(self, major: int, minor: int) -> bool:
        """If not, the driver compiles each kernel at its first launch, which can take minutes."""
        built = [tuple(map(int, re.findall(r"\d+", x))) for x in self.architectures]
        return any((major, 0) <= own <= (major, minor) for own in built)

    def __str__(self) -> str:
        built = f"The CUDA kernels were built by nvcc {self.nvcc}, for "
        return " ".join(
            [f"{built}{', '.join(self.architectures)}."] * bool(self.nvcc) + [self.left_out]
        ).strip()


BUILD = Build(**json.loads(extension.build_record))
