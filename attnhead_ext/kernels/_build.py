"""The compiled extension, and what it remembers of its build. No other module imports it."""

import json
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

__all__ = ["BUILD", "Build", "are_canonical", "extension", "survey"]

are_canonical = extension.are_canonical
survey = extension.survey


@dataclass(frozen=True)
class Build:
    """csrc/toolchain/plan.py writes this. pip hides a build's own messages."""

    id: str  # changes with the kernels' source, nvcc and its flags
    nvcc: str | None  # its version, or None in a CPU-only build
    architectures: list[str]
    left_out: str  # what is missing, why, and what to do about it; empty if nothing is

    def __str__(self) -> str:
        built = f"The CUDA kernels were built by nvcc {self.nvcc}, for "
        return " ".join(
            [f"{built}{', '.join(self.architectures)}."] * bool(self.nvcc) + [self.left_out]
        ).strip()


BUILD = Build(**json.loads(extension.build_record))
