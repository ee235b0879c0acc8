"""Files of examples, as people save them."""

import gzip
from dataclasses import replace

import datasets
import pandas
import pytest

from attnhead_ext.cli._examples import Examples, read_examples

CLASSES = {0: "NEGATIVE", 1: "POSITIVE"}
EXPECTED = Examples([['"Fog", again', "NA", "007"]], [1, 0, 1])


def read(folder, name, content, text_columns=None, label_column=None, classes=CLASSES):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(folder / name, text_columns, label_column, classes)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"""Fog"", again",1\nNA,0\n007,1'),
        (
            "a.CSV",
            '\ufeffLabel; Review ;\r\n1;"""Fog"", again";\r\n;;\r\n0.0;NA;\r\n1;007;\r\n\r\n',
        ),
        ("a.csv", '\n,id,text,label\n0,a,"""Fog"", again",positive\n1,b,NA,negative\n2,c,007, 1\n'),
        ("a.tsv", 'text;label\n"""Fog"", again";1\nNA;0\n007;1'),
        # The bytes are in the test's id, which must be the same for every worker: hence no time.
        (
            "a.csv.gz",
            gzip.compress(b'text,label\n"""Fog"", again",True\nNA,false\n007,TRUE', mtime=0),
        ),
        ("a.tsv", 'sentence\tlabel\n"Fog", again\t1\nNA\t0\n007\t1\n'),
        ("a.tsv", 'sentence\tlabel\n"""Fog"", again"\t1\nNA\t0\n007\t1\n'),
        (
            "a.jsonl",
            '{"text": "\\"Fog\\", again", "label": 1}\n\n{"label": "NEGATIVE", "text": "NA"}\r\n'
            '{"text": "007", "label": 1, "more": [1]}\n',
        ),
    ],
)
def test_forms_of_one_table(tmp_path, name, content):
    assert read(tmp_path, name, content) == EXPECTED


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", pandas.DataFrame.to_parquet),
        ("a.xlsx", pandas.DataFrame.to_excel),
        ("a.json", lambda rows, file: rows.to_json(file, orient="records", indent=2)),
        ("a.jsonl.gz", lambda rows, file: rows.to_json(file, orient="records", lines=True)),
        ("a", lambda rows, file: datasets.Dataset.from_pandas(rows).save_to_disk(file)),
    ],
)
def test_what_libraries_save(tmp_path, name, save):
    rows = pandas.DataFrame(
        {"text": [*EXPECTED.texts[0], None], "label": [True, False, True, True]}
    )
    save(rows, tmp_path / name)
    found = read_examples(tmp_path / name, None, None, CLASSES)
    assert found == Examples(EXPECTED.texts, EXPECTED.labels, skipped=1)


def test_quotes_in_a_tsv(tmp_path):
    apart = read(tmp_path, "a.tsv", 'text\tlabel\n"Fog\t1\nand\t0\nrain"\t1\n')
    assert apart == Examples([['"Fog', "and", 'rain"']], [1, 0, 1])
    assert read(tmp_path, "a.tsv", 'text\tlabel\n"Fog\nrain"\t1\n') == Examples(
        [["Fog\nrain"]], [1]
    )


def test_pairs_and_files_without_labels(tmp_path):
    assert read(tmp_path, "a.csv", "a,b,y\nx,z,1", ["b", "a"], "y") == Examples([["z"], ["x"]], [1])
    assert read(tmp_path, "a.csv", "id,text\n1,x", classes=None) == Examples([["x"]])
    one_column = read(tmp_path, "a.csv", 'review\nfog, again\n"a, b"', classes=None)
    assert one_column == Examples([["fog, again", "a, b"]])
    assert read(tmp_path, "a.txt", "x,1\r\ny", classes=None) == Examples([["x,1\ny"]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", "text,label\n", "no rows below its header"),
        ("a.csv", "fog,1\nrain,0", "first row must name the columns, and --label-column"),
        ("a.csv", "a,b,label\nx,y,0", "none of which is text or sentence.*--text-column"),
        ("a.csv", "text,text,label\nx,y,0", "several of which"),
        ("a.csv", "text,label\nfog, again,1", "rows do not fit its header.*line 2"),
        ("a.csv", "text,label\nx,1\n\ny,-1", "row 4 has the label '-1'.*0 or NEGATIVE"),
        ("a.csv", "text,label\nx,1\ny", "row 3 has the label ''"),
        ("a.csv", "text,label\n,1", "no row has a text"),
        ("a.csv", "id,label\n17,1\n18,0", "'id' has only numbers"),
        (
            "a.json",
            '{"text": {"0": "x"}, "label": {"0": 1}}',
            "a dict as its text.*orient='records'",
        ),
        ("a.jsonl", '{"text": [{"role": "user"}], "label": 1}', "row 1 has a list as its text"),
        ("a.parquet", "fog", "[Pp]arquet"),
        ("a.xlsx", "fog", "Excel"),
        ("a.csv.gz", "fog", "gzip"),
        ("a.csv", "text,label\ncafé,1".encode("cp1252"), "is not UTF-8"),
        ("a.csv", "text,label\nx,1".encode("utf-16"), "is not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 1}\n\n{"text"', "line 3 is broken"),
        ("a.jsonl", "[1, 2]", "one JSON object on each line"),
        ("a.txt", "fog", "a classifier needs labels"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("above", "separator", "titles"),
    [
        ("sep=;\n", ";", 0),
        ('\ufeff"sep=|"\r\n', "|", 0),
        ("Reviews, from May\n", ";", 1),
        ("Reviews,,\nExported on Monday,,\n,,\n\n", ",", 2),
        ('sep=,\n"Two\nlines"\n', ",", 2),
    ],
)
def test_lines_above_the_header(tmp_path, above, separator, titles):
    table = 'text,label\n"""Fog""# again",1\nNA,0\n007,1'.replace(",", separator).replace("#", ",")
    assert read(tmp_path, "a.csv", above + table) == replace(EXPECTED, title_rows=titles)


def test_a_sheet_with_a_title_keeps_its_row_numbers(tmp_path):
    rows = [["Reviews", None], [None, None], ["Body", "Label"], ["fog", 1], ["rain", 7]]
    pandas.DataFrame(rows).to_excel(tmp_path / "a.xlsx", header=False, index=False)
    with pytest.raises(ValueError, match="row 5 has the label '7'"):
        read_examples(tmp_path / "a.xlsx", None, None, CLASSES)
    assert read_examples(tmp_path / "a.xlsx", ["body"], None, None) == Examples(
        [["fog", "rain"]], title_rows=1
    )
