"""Reading texts, and their labels, from a user's file."""

import csv
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SEPARATORS = {".csv": ",;\t", ".tsv": "\t"}  # spreadsheets in many countries save with semicolons
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TEXT_NAMES, _LABEL_NAMES = ("text", "sentence"), ("label", "labels")


@dataclass(frozen=True)
class Examples:
    texts: list[list[str]]  # one column, or two for pairs
    labels: list[int] | None = None


def read_examples(
    file: Path,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    classes: Mapping[int, str] | None,
) -> Examples:
    """Labels are read only for a model with `classes`."""
    try:
        return _read(file, text_columns, label_column, classes)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason}); save it as that") from error
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error


def _read(
    file: Path,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    classes: Mapping[int, str] | None,
) -> Examples:
    content, suffix = file.read_text(encoding="utf-8-sig"), file.suffix.lower()
    if not content.strip():
        raise ValueError("it is empty")
    if suffix not in (*_SEPARATORS, *_JSON_LINES):
        if classes is not None:
            raise ValueError("a classifier needs labels, from a .csv, .tsv or .jsonl file")
        return Examples([[content]])

    rows = _json_lines(content) if suffix in _JSON_LINES else _table(content, _SEPARATORS[suffix])
    rows = rows[(rows.map(str.strip) != "").any(axis=1)]
    names = [name for name in rows.columns if name]
    if rows.empty:
        raise ValueError("it has no rows below its header")
    if classes is not None:
        label_column = _column(names, [label_column] if label_column else _LABEL_NAMES, "label")
    others = [name for name in names if name != label_column]
    guess = others if len(others) == 1 and classes is not None else _TEXT_NAMES
    wanted = [[name] for name in text_columns] if text_columns else [guess]
    columns = [rows[_column(names, choices, "text")] for choices in wanted]
    for column in columns:
        for row, text in column.items():
            if not text.strip():
                raise ValueError(f"row {row} has no {column.name}")
    texts = [column.str.strip().tolist() for column in columns]
    if classes is None:
        return Examples(texts)
    return Examples(texts, [_class_of(x, row, classes) for row, x in rows[label_column].items()])


def _json_lines(content: str) -> Any:
    """Every cell as text, and rows numbered from 1."""
    import pandas

    lines = "\n".join(line for line in content.split("\n") if line.strip())
    try:
        rows = pandas.read_json(io.StringIO(lines), lines=True, dtype=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"it must have one JSON object on each line ({error})") from error
    if not all(isinstance(name, str) for name in rows.columns):
        raise ValueError("it must have one JSON object on each line")
    rows.index += 1
    return rows.astype(object).where(rows.notna(), "").map(str)


def _table(content: str, separators: str) -> Any:
    """Every cell as text, and rows numbered as in a spreadsheet."""
    import pandas

    skipped = len(content) - len(content.lstrip("\n"))
    header = content[skipped:].partition("\n")[0]
    separator = max(separators, key=header.count)
    options = {
        "sep": separator,
        "header": None,
        "dtype": str,
        "na_filter": False,
        "skiprows": skipped,
    }
    quoting = (
        csv.QUOTE_NONE if separator == "\t" and _has_bare_quotes(content) else csv.QUOTE_MINIMAL
    )
    try:
        cells = pandas.read_csv(
            io.StringIO(content), quoting=quoting, skip_blank_lines=False, **options
        )
    except pandas.errors.ParserError as error:
        raise ValueError(f"its rows do not fit its header, {header[:60]!r}: {error}") from error
    cells.index += 1 + skipped
    return cells.iloc[1:].set_axis(list(cells.iloc[0].str.strip()), axis=1)


def _has_bare_quotes(content: str) -> bool:
    """Spreadsheets quote a TSV's cells as a CSV's. Many data sets leave quotes as plain text."""
    try:
        for _ in csv.reader(io.StringIO(content), delimiter="\t", strict=True):
            pass
    except csv.Error:
        return True
    return False


def _column(names: list[str], choices: Sequence[str], role: str) -> str:
    found = [name for name in names if name in choices]
    found = found or [name for name in names if name.lower() in map(str.lower, choices)]
    if len(found) != 1:
        fault = "several" if found else "none"
        raise ValueError(
            f"its header has {[name[:40] for name in names]}, {fault} of which "
            f"{'are' if found else 'is'} {' or '.join(choices)}. The first row must name the "
            f"columns, and --{role}-column chooses one"
        )
    return found[0]


def _class_of(label: str, row: int, classes: Mapping[int, str]) -> int:
    """By its name, or else its number."""
    word = label.strip().lower()
    found = [number for number, name in classes.items() if name.lower() == word]
    with suppress(ValueError):
        found = found or [number for number in classes if number == float(word)]
    if len(found) != 1:
        known = ", ".join(f"{number} or {name}" for number, name in list(classes.items())[:10])
        raise ValueError(f"row {row} has the label {label[:40]!r}, and the model knows {known}")
    return found[0]
