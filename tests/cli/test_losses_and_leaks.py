"""The commands overwrite no input, drop no text, and store nothing that was not asked for."""

import json
import os
import re

import pytest

from commands import SENTENCES, run, saved, saved_vision

LINKS = {"itself": None, "soft link": os.symlink, "hard link": os.link}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    "command",
    [
        "show MODEL 0.0 --image IN -o OUT",
        "show MODEL 0.0 --file IN -o OUT",
        "scan MODEL --file IN -o OUT",
        "scan MODEL --file IN -o page.html --json OUT",
        "prune MODEL --data IN --eval other --remove 1 -o pruned --plot OUT",
        "prune MODEL --data other --eval . --remove 1 -o pruned --plot OUT",
    ],
)
def test_an_output_that_is_an_input_is_refused_at_the_start(
    tmp_path, monkeypatch, capsys, command, link
):
    monkeypatch.chdir(tmp_path)
    (given := tmp_path / "a.png").write_text("mine")
    if make := LINKS[link]:
        make(given, "b.png")
    assert run(
        *command.replace("IN", "a.png").replace("OUT", "b.png" if make else str(given)).split()
    )
    assert "it is also an input" in capsys.readouterr().err
    assert given.read_text() == "mine"


def test_a_hard_link_to_a_file_of_the_model_is_refused(tmp_path, capsys):
    folder = saved(tmp_path / "in", "gpt2")
    os.link(folder / "config.json", tmp_path / "scores.json")
    assert run("scan", folder, "--json", tmp_path / "scores.json")
    assert "the model's own files" in capsys.readouterr().err


def test_scan_refuses_a_text_that_is_too_long_and_writes_nothing(tmp_path, capsys):
    folder, outputs = (
        saved(tmp_path / "in", "gpt2", n_positions=20),
        ("-o", tmp_path / "p", "--json", tmp_path / "j"),
    )
    assert run("scan", folder, *outputs, "--text", "w1 " * 30)
    assert "31 tokens, and the model takes 20" in capsys.readouterr().err
    assert [*tmp_path.iterdir()] == [folder]


def test_no_output_names_a_folder_above_the_model(tmp_path):
    private, out = tmp_path / "private-folder", tmp_path / "out"
    folder, (vision, image) = saved(private / "tiny", "gpt2"), saved_vision(private / "vit")
    (data := private / "a.txt").write_text("\n".join(SENTENCES))
    out.mkdir()
    assert not run("scan", folder, "--file", data, "--json", out / "j", "-o", out / "page.html")
    assert not run("show", folder, "0.0", "--file", data, "-o", out / "a.svg")
    assert not run("show", vision, "0.0", "--image", image, "-o", out / "b.svg")
    pruning = ("prune", folder, "--data", data, "--eval", data, "--remove", 1, "--rounds", 1)
    assert not run(*pruning, "-o", out / "ours")
    assert not run(*pruning, "-o", out / "portable", "--portable")
    assert json.loads((out / "j").read_text())["model"] == "tiny"
    files = [x for x in out.rglob("*") if x.is_file()]
    assert [x for x in files if b"private-folder" in x.read_bytes()] == []


@pytest.mark.parametrize(
    "command",
    [
        "scan MODEL -o p --text a --file b",
        "view MODEL --text a --text b",
        "show MODEL 0.0 -o a.png --file a --file b",
        "prune MODEL --data a --data b --eval c --remove 1 -o d",
    ],
)
def test_two_texts_are_refused(capsys, command):
    with pytest.raises(SystemExit):
        run(*command.split())
    assert re.search("given twice|not allowed with", capsys.readouterr().err)


def test_a_text_that_scan_would_not_use_is_refused(tmp_path, capsys):
    assert run("scan", "MODEL", "--text", "w1")
    assert "for the page that -o writes" in capsys.readouterr().err
    folder = saved(tmp_path, "gpt2")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert run("scan", folder, "--text", "w1", "-o", tmp_path / "page.html")
    assert "has no tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ((), "Cut 1 of {}'s 3 texts short at 700 tokens."),
        (("--max-tokens", 50), "Cut 2 of {}'s 3 texts short at 50 tokens."),
    ],
)
def test_a_classifier_reads_all_that_it_can_and_counts_the_rest(tmp_path, capsys, flags, note):
    folder, data = (
        saved(tmp_path / "in", "distilbert", max_position_embeddings=700),
        tmp_path / "a.csv",
    )
    data.write_text("Reviews\ntext,label\n" + "".join(f"{'w1 ' * n},1\n" for n in (9, 600, 800)))
    files = ("--data", data, "--eval", data, "-o", tmp_path / "out")
    assert not run("prune", folder, *files, "--remove", 1, "--rounds", 1, *flags)
    printed = capsys.readouterr().out
    assert note.format(data) in printed
    assert f"Skipped 1 of {data}'s rows: above the header." in printed
