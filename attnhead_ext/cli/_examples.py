"""Reading texts, and their labels, from a user's file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attnhead_ext.cli._files import read_file

_TEXT_NAMES, _LABEL_NAMES = ("text", "sentence"), ("label", "labels")
_TRUTH = {"false": "0", "true": "1"}


@dataclass(frozen=True)
class Examples:
    texts: list[list[str]]  # one column, or two for pairs
    labels: list[int] | None = None
    skipped: int = 0  # rows that had no text
    title_rows: int = 0  # above the header


def read_examples(
    file: Path,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    classes: Mapping[int, str] | None,
) -> Examples:
    """Labels are read only for a model with `classes`."""
    names = [*(text_columns or _TEXT_NAMES), *([label_column] if label_column else _LABEL_NAMES)]
    try:
        content = read_file(file, {name.lower() for name in names})
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason}); save it as that") from error
    except (ImportError, FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # each format's library has its own
        raise ValueError(f"{file}: {error}") from error
    if isinstance(content, str) and classes is not None:
        raise ValueError(
            f"{file}: a classifier needs labels, from a table such as a .csv or .jsonl"
        )
    if isinstance(content, str):
        return Examples([[content]])
    try:
        found = _of_table(content, text_columns, label_column, classes)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
    return replace(found, title_rows=content.attrs.get("title_rows", 0))


def _of_table(
    rows: Any,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    classes: Mapping[int, str] | None,
) -> Examples:
    rows = rows.astype(object).where(rows.notna(), "")
    rows = rows[rows.map(lambda x: not isinstance(x, str) or bool(x.strip())).any(axis=1)]
    names = [name for name in rows.columns if name]
    if rows.empty:
        raise ValueError("it has no rows below its header")
    if classes is not None:
        label_column = _column(names, [label_column] if label_column else _LABEL_NAMES, "label")
    others = [name for name in names if name != label_column]
    wanted = (
        [[x] for x in text_columns]
        if text_columns
        else [others if len(others) == 1 else _TEXT_NAMES]
    )
    columns = [_as_text(rows[_column(names, choices, "text")]) for choices in wanted]
    has_text = (columns[0] != "") & (columns[-1] != "")
    if not has_text.any():
        raise ValueError(f"no row has a {' and a '.join(x.name for x in columns)}")
    first = columns[0][has_text]
    is_guessed = not text_columns and first.name.lower() not in _TEXT_NAMES
    if is_guessed and first.str.fullmatch(r"[-+\d.,eE]*\d").all():
        raise ValueError(
            f"its column {first.name!r} has only numbers. --text-column chooses the text"
        )
    texts, skipped = [column[has_text].tolist() for column in columns], int((~has_text).sum())
    if classes is None:
        return Examples(texts, None, skipped)
    labels = _as_text(rows[label_column])[has_text]
    return Examples(texts, [_class_of(x, row, classes) for row, x in labels.items()], skipped)


def _as_text(column: Any) -> Any:
    for row, cell in column.items():
        if not isinstance(cell, str | int | float):
            hint = ". Save a DataFrame with orient='records'" if isinstance(cell, dict) else ""
            raise ValueError(
                f"row {row} has a {type(cell).__name__} as its {column.name}, and not text{hint}"
            )
    return column.map(lambda cell: str(cell).strip())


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
    """By its name, or else its number. False and true are 0 and 1."""
    word = label.strip().lower()
    found = [number for number, name in classes.items() if name.lower() == word]
    with suppress(ValueError):
        found = found or [number for number in classes if number == float(_TRUTH.get(word, word))]
    if len(found) != 1:
        known = ", ".join(f"{number} or {name}" for number, name in list(classes.items())[:10])
        raise ValueError(f"row {row} has the label {label[:40]!r}, and the model knows {known}")
    return found[0]
