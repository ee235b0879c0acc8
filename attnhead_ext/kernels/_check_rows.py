"""What the self-check found about one family of kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

OK = "ok"
WRONG, FAULT, HANG = "WRONG", "FAULT", "HANG"
FAILURES = (WRONG, FAULT, HANG)
UNFINISHED = "UNFINISHED"  # for a cause that says nothing about the kernels, such as a full GPU


@dataclass
class Row:
    name: str
    result: str = UNFINISHED
    cause: str = ""
    cases: int = 0  # how many were compared with the reference
    forward_error: float | None = None
    backward_error: float | None = None
    # For each timed call, torch's time over ours: forward, and then forward plus backward.
    speeds: dict[str, list[float]] = field(default_factory=dict)

    def add_case(self, forward_errors: Sequence[float], backward_errors: Sequence[float]) -> None:
        self.cases += 1
        self.forward_error = _largest(self.forward_error, *forward_errors)
        self.backward_error = _largest(self.backward_error, *backward_errors)


def _largest(*errors: float | None) -> float | None:
    known = [error for error in errors if error is not None]
    # Unlike Python's max, torch's keeps a NaN.
    return torch.tensor(known, dtype=torch.float64).max().item() if known else None
