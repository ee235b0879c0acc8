"""Results with a number for each head, which print as tables and convert to pandas."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from attnhead_ext._extras import require
from attnhead_ext.analysis._model import parse_name
from attnhead_ext.autograd import torch_internals

_LISTED = 5  # heads for each score


class HeadTable(Tensor):
    """A [layers, heads] tensor, with NaN where there is no head. `table["5.5"]` is one head's.

    Operations on it give plain tensors.
    """

    __torch_function__ = torch_internals.no_subclass_handler

    title: str
    note: str
    chance: float | None  # the level that random weights would give

    def top(self, count: int = _LISTED, *, largest: bool = True) -> list[str]:
        """The names of the heads with the largest values, or the smallest, in order."""
        if count < 0:
            raise ValueError(f"count is {count}, and must be at least 0")
        ranked = sorted(_cells(self), key=lambda cell: cell[2], reverse=largest)
        return [f"{layer}.{head}" for layer, head, _ in ranked[:count]]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each layer and a column for each head."""
        return _pandas().DataFrame(self.tolist()).rename_axis(index="layer", columns="head")

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(parse_name(index) if isinstance(index, str) else index)

    def __deepcopy__(self, memo: Any) -> "HeadTable":
        return head_table(self.clone(), self.title, self.note, self.chance)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        largest = max((abs(value) for *_, value in _cells(self) if math.isfinite(value)), default=0)
        digits = max(2 - math.floor(math.log10(largest or 1)), 0) - (0.1 <= largest < 1)
        rows = [
            [str(layer), *("" if math.isnan(x) else f"{x:.{digits}f}" for x in row)]
            for layer, row in enumerate(self.tolist())
            if not all(map(math.isnan, row))
        ]
        return _text(
            self.title, ["layer \\ head", *map(str, range(self.shape[1]))], rows, self.note
        )


def head_table(grid: Tensor, title: str, note: str = "", chance: float | None = None) -> HeadTable:
    table: HeadTable = grid.as_subclass(HeadTable)
    table.title, table.note, table.chance = title, note, chance
    return table


class Scores(Mapping[str, HeadTable]):
    """Several HeadTables, by key or as attributes. `recipe` says how they were measured."""

    def __init__(self, grids: Mapping[str, Tensor], recipe: Mapping[str, Any]) -> None:
        self.recipe = dict(recipe)
        self._tables = {
            name: head_table(x, name, recipe["description"]) for name, x in grids.items()
        }
        vars(self).update(self._tables)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each head: its layer, its number and its scores."""
        return _pandas().DataFrame(rows_of(self), columns=["layer", "head", *self])

    def __getitem__(self, name: str) -> HeadTable:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        rows = [
            [name, *(f"{head} ({table[head].item():.2f})" for head in table.top())]
            for name, table in self.items()
        ]
        return _text("The highest heads", None, rows, self.recipe["description"])


def rows_of(scores: Scores) -> list[dict[str, float]]:
    rows: dict[tuple[int, int], dict[str, float]] = {}
    for name, table in scores.items():
        for layer, head, value in _cells(table):
            rows.setdefault((layer, head), {"layer": layer, "head": head})[name] = value
    return list(rows.values())


def _cells(table: Tensor) -> Iterator[tuple[int, int, float]]:
    for layer, row in enumerate(table.tolist()):
        yield from ((layer, head, x) for head, x in enumerate(row) if not math.isnan(x))


def _pandas() -> Any:
    require("hf", "pandas")
    import pandas

    return pandas


def _text(title: str, headings: list[str] | None, rows: Sequence[list[str]], note: str) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, justify="right") for heading in headings or ())
    table = Table(*columns, box=None, show_header=headings is not None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    console = Console(
        file=text, width=4000, markup=False, emoji=False, force_jupyter=False, color_system=None
    )
    console.print(title, table)
    console.print(note, width=100)
    return "\n".join(line.rstrip() for line in text.getvalue().strip().splitlines())
