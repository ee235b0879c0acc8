"""A user's file as text, or as a table whose rows have their numbers for an index."""

import csv
import gzip
import io
import json
import re
from pathlib import Path
from typing import Any

from attnhead_ext._extras import require

_TABLES, _SEPARATORS = (".csv", ".tsv"), ",;|\t"  # in many countries, a CSV has semicolons
_NO_SEPARATOR = "\x1f"  # for one column, whose commas are then text
_MOST_LINES_ABOVE = 20  # a header
_JSON = (".jsonl", ".ndjson", ".json")
_ONE_OBJECT_EACH = "it must have one JSON object on each line, or an array of them"


def read_file(file: Path, names: set[str]) -> Any:
    """A DataFrame, or for plain text a string.

    A header is known by one of `names`, in lower case. `attrs["title_rows"]` counts those above it.
    """
    import pandas

    suffix = file.suffix.lower()
    if file.is_dir():
        return _numbered(_saved_data_set(file), 1)
    if suffix == ".parquet":
        require("data", "pyarrow")
        return _numbered(pandas.read_parquet(file), 1)
    if suffix == ".xlsx":
        require("data", "openpyxl")
        cells = pandas.read_excel(file, header=None, dtype=object, na_filter=False)
        return _below_header(cells, *_header_row(cells.to_numpy()[:_MOST_LINES_ABOVE], names))
    opener: Any = gzip.open if suffix == ".gz" else open
    with opener(file, "rt", encoding="utf-8-sig") as stream:
        content = stream.read()
    suffix = Path(file.stem).suffix.lower() if suffix == ".gz" else suffix
    if not content.strip():
        raise ValueError("it is empty")
    if suffix in _JSON:
        return _json_objects(content)
    return _table(content, names) if suffix in _TABLES else content


def _numbered(rows: Any, first: int) -> Any:
    return rows.set_axis(range(first, first + len(rows))).rename(columns=lambda x: str(x).strip())


def _saved_data_set(folder: Path) -> Any:
    require("data", "datasets")
    import datasets

    found = datasets.load_from_disk(folder)
    if isinstance(found, datasets.DatasetDict):
        raise ValueError(
            f"it has the splits {list(found)}. Name one, as in {folder / next(iter(found))}"
        )
    return found.to_pandas()


def _json_objects(content: str) -> Any:
    import pandas

    def parsed(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise ValueError(
                f"{_ONE_OBJECT_EACH}, and line {line} is broken: {error.msg}"
            ) from error

    if content.lstrip().startswith("["):
        rows = dict(enumerate(parsed(content, 1), 1))
    else:
        rows = {at: parsed(x, at) for at, x in enumerate(content.split("\n"), 1) if x.strip()}
    for number, row in rows.items():
        if not isinstance(row, dict):
            raise ValueError(f"{_ONE_OBJECT_EACH}, and row {number} is none")
    return pandas.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _header_row(rows: Any, names: set[str]) -> tuple[int, int]:
    """The first row with one of `names`, or else with anything. And the count of titles above."""
    filled = [{str(cell).strip(' "').lower() for cell in row} - {""} for row in rows]
    header = max(range(len(filled)), key=lambda at: (bool(filled[at] & names), bool(filled[at])))
    return header, sum(map(bool, filled[:header]))


def _below_header(cells: Any, header: int, titles: int) -> Any:
    """Rows keep the numbers that a spreadsheet shows."""
    rows = cells.loc[header + 1 :].set_axis(list(cells.loc[header]), axis=1)
    rows.attrs["title_rows"] = titles
    return _numbered(rows, header + 2)


def _table(content: str, names: set[str]) -> Any:
    """Every cell as text."""
    import pandas

    lines = re.sub(r'\A"?sep=.*', "", content).split("\n")  # that line is a hint for Excel
    top = (re.split(f"[{_SEPARATORS}]", line) for line in lines[:_MOST_LINES_ABOVE])
    at, titles = _header_row(top, names)
    content, header = "\n".join(lines[at:]), lines[at]
    separator = "\t" if "\t" in header else max(_SEPARATORS, key=header.count)
    options = {
        "sep": separator if separator in header else _NO_SEPARATOR,
        "header": None,
        "dtype": str,
        "na_filter": False,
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
    return _below_header(cells.set_axis(cells.index + at), at, titles)


def _has_bare_quotes(content: str) -> bool:
    """Spreadsheets quote a TSV's cells as a CSV's. Many data sets leave quotes as plain text.

    Then two of those can look like one cell of several lines, though each line is a whole row.
    """
    try:
        rows = [x for x in csv.reader(io.StringIO(content), delimiter="\t", strict=True) if x]
    except csv.Error:
        return True
    tabs = [line.count("\t") for line in content.split("\n") if line]
    return len(rows) < len(tabs) and len(set(tabs)) == 1
