"""Files of examples, as people save them."""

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


def test_pairs_and_files_without_labels(tmp_path):
    assert read(tmp_path, "a.csv", "a,b,y\nx,z,1", ["b", "a"], "y") == Examples([["z"], ["x"]], [1])
    assert read(tmp_path, "a.csv", "id,text\n1,x", classes=None) == Examples([["x"]])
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
        ("a.csv", "text,label\n,1", "row 2 has no text"),
        ("a.csv", "text,label\ncafé,1".encode("cp1252"), "is not UTF-8"),
        ("a.csv", "text,label\nx,1".encode("utf-16"), "is not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text"', "one JSON object on each line"),
        ("a.jsonl", "[1, 2]", "one JSON object on each line"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"label": 1}', "row 2 has no text"),
        ("a.txt", "fog", "a classifier needs labels"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)
