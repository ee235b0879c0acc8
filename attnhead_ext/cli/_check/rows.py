"""What the check found about one family of kernels, and how that is printed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from rich.table import Table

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


def table_of(rows: Iterable[Row]) -> Table:
    table = Table("kernels", box=None, pad_edge=False)
    for heading in ("fwd error", "bwd error", "fwd speed", "fwd+bwd speed", "result"):
        table.add_column(heading, justify="right")

    def ratios(speeds: Sequence[float]) -> list[str]:
        return [f"{speed:.2f}x" for speed in speeds] + ["-"] * (2 - len(speeds))

    for row in rows:
        errors = ["-" if x is None else f"{x:.1e}" for x in (row.forward_error, row.backward_error)]
        if row.name.startswith("cpu"):  # which has one timed call
            table.add_row(row.name, *errors, *ratios(*row.speeds.values()), row.result)
            continue
        table.add_row(row.name, *errors, "", "", row.result)
        for call, speeds in row.speeds.items():
            table.add_row(f"  {call}", "", "", *ratios(speeds))
    return table
