"""The table that `attnhead check` prints."""

from collections.abc import Iterable, Sequence

from rich.table import Table

from attnhead_ext.kernels import Row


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
