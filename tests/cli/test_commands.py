"""attnhead scan, show and prune, on small models in folders."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
import transformers

import attnhead_ext as ah
import models
from attnhead_ext import _extras
from commands import MARKUP, SENTENCES, WORDS, run, saved, saved_vision


def test_scan_writes_json(tmp_path):
    assert not run("scan", saved(tmp_path / "in", "gpt2"), "--json", tmp_path / "j")
    scores, written = (
        ah.attach(models.small("gpt2")).scan(),
        json.loads((tmp_path / "j").read_text()),
    )
    assert written["recipe"] == scores.recipe
    assert written["heads"][7] == {"layer": 1, "head": 1} | {
        name: pytest.approx(table["1.1"].item()) for name, table in scores.items()
    }


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_scan_needs_no_tokenizer(tmp_path, kind):
    models.small(kind).save_pretrained(tmp_path)
    assert not run("scan", tmp_path, "-o", tmp_path / "page.html")
    assert '"labels": [" 1", ' in (tmp_path / "page.html").read_text()


def test_show(tmp_path):
    folder = saved(tmp_path / "$\\model$", "llama")
    assert not run("show", folder, "1.2", "--text", " ".join(MARKUP), "-o", tmp_path / "a.svg")
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert not run("show", folder, "1.2", "--text", "w1 w2 " * 400, "-o", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_show_takes_two_texts_or_an_image(tmp_path):
    folder, picture = saved(tmp_path / "t5", "t5"), tmp_path / "a.svg"
    assert not run("show", folder, "4.2", "--text", "w11 w12", "--target", "w13", "-o", picture)
    assert {"w12", "w13"} <= {*re.findall(r"w1\d", picture.read_text())}
    folder, image = saved_vision(tmp_path / "vit")
    assert not run("show", folder, "1.2", "--image", image, "-o", picture)
    assert "weight from [CLS]" in picture.read_text()


def row(output, name):
    return re.search(rf"^ {name} +(.*)", output, re.MULTILINE)[1].split()


def prune(folder, data, amount, *flags):
    files = ("--data", data, "--eval", data, "-o", folder.parent / "out")
    assert not run("prune", folder, "--remove", amount, *files, *flags)


def test_prune_a_classifier(tmp_path, capsys):
    folder, data, labels = saved(tmp_path / "in", "distilbert"), tmp_path / "a.csv", [0, 1] * 20
    data.write_text("text,label\n" + "".join(map("{},{}\n".format, SENTENCES, labels)))
    prune(folder, data, "50%", "--rounds", 2)

    given = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        SENTENCES, padding=True, return_tensors="pt"
    )
    model, loaded, labels = (
        models.small("distilbert"),
        ah.load(tmp_path / "out"),
        torch.tensor(labels),
    )
    before, heads = model(**given).logits, ah.attach(model)
    for count in (4, 5):
        table = heads.importance({**given, "labels": labels}, normalize=True)
        heads.prune(table.top(count, largest=False))
    models.assert_near(after := loaded(**given).logits, model(**given).logits)
    accuracies = [f"{(x.argmax(1) == labels).float().mean():.2%}" for x in (before, after)]
    output = capsys.readouterr().out
    assert row(output, "accuracy")[:2] == accuracies
    assert row(output, "heads") == ["18", "9", "9"]
    assert "On 40 examples, the pruned model is within noise of the original" in output
    assert not run("scan", tmp_path / "out")


@pytest.mark.parametrize(("kind", "is_smaller"), [("llama", True), ("gpt2", False)])
def test_prune_evenly_into_a_portable_model_with_a_plot(
    tmp_path, monkeypatch, capsys, kind, is_smaller
):
    monkeypatch.chdir(tmp_path)
    saved("model", kind)
    (tmp_path / "a.csv").write_text("id,text\n0,\n" + "".join(f"1,{x}\n" for x in SENTENCES))
    flags = "--remove 33% --even --portable --plot out/curve.svg -o out"
    assert not run(*f"prune model --data a.csv --eval a.csv {flags}".split())
    output, plain = (
        capsys.readouterr().out,
        transformers.AutoModelForCausalLM.from_pretrained("out"),
    )
    assert row(output, "heads") == ["18", "12", "12"]
    assert row(output, "parameters")[is_smaller] == f"{plain.num_parameters():,}"
    assert ("saved as zeros" not in output) == is_smaller
    assert "Skipped 1 of a.csv's rows" in output
    assert ElementTree.parse("out/curve.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_prune_a_language_model(tmp_path, capsys, kind):
    folder, data = saved(tmp_path / "in", kind), tmp_path / "a.txt"
    data.write_text("\n".join(SENTENCES))
    prune(folder, data, 4, "--max-tokens", 400)
    assert len(ah.attach(ah.load(tmp_path / "out")).names) == 14
    found = float(row(capsys.readouterr().out, "(?:masked )?perplexity")[0])
    if kind == "llama":
        ids = torch.tensor([[1, *map(WORDS.index, data.read_text().split())]])
        assert found == pytest.approx(
            models.small(kind)(ids, labels=ids).loss.exp().item(), abs=0.01
        )


PRUNE = "prune model --data a.txt --eval a.txt"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("scan ./no/such/folder", "cannot load ./no/such/folder"),
        ("scan .", "cannot load ."),
        ("scan model --json no/a.json", "there is no folder no"),
        ("scan model/config.json", "is a file"),
        ("scan model --json model/config.json", "one of the model's own files"),
        ("scan model --json x -o ./x", "both to be written to x"),
        ("scan model -o a.html --text \udcff", "--text is not UTF-8"),
        (f"{PRUNE} --remove 1 -o model/config.json/out", "cannot write model/config.json/out"),
        (f"{PRUNE} --remove 1 --even -o out", "too little to leave even layers"),
        (f"{PRUNE} --remove 1 --plot a.txt -o out", "must end in .png"),
        ("show model 9.9 --text w1 -o a.png", "there is no head 9.9"),
        ("view model --file no.txt", "No such file"),
        ("view model --image model/config.json", "reads no images"),
        ("view model --target w1", "needs an encoder-decoder"),
        ("show model five --text w1 -o a.png", "no head's name"),
        ("show model 0.0 --text w1 -o a.txt", "must end in .png"),
        ("show model 0.0 --text= -o a.png", "--text is empty"),
        (f"{PRUNE} --remove 0.5 -o out", "must be a share such as 50%"),
        (f"{PRUNE} --remove 120% -o out", "must be from 1 to 18"),
        (f"{PRUNE} --remove 1 -o model", "a new or an empty folder"),
        (f"{PRUNE} --remove 1 -o out", "No such file or directory: 'a.txt'"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    saved("model", "gpt2")
    capsys.readouterr()
    assert run(*command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"n_layer": 4}, "h.3.attn.c_attn.bias is missing"),
        ("config.json", {"n_layer": 2}, "is unexpected"),
        (
            "config.json",
            {"architectures": ["GPT2ForSequenceClassification"]},
            "score.weight is missing",
        ),
        ("config.json", {"n_head": "six"}, "n_head"),
        ("tokenizer.json", {"model": 3}, "cannot load the tokenizer"),
    ],
)
def test_a_damaged_model_gives_one_line(tmp_path, capsys, file, change, message):
    file = saved(tmp_path, "gpt2") / file
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    capsys.readouterr()
    assert run("scan", tmp_path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_files_are_written_though_the_pipe_is_closed(tmp_path):
    command = [sys.executable, "-m", "attnhead_ext", "scan", saved(tmp_path / "in", "gpt2")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "-o", tmp_path / "a.html"], **pipes) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert "</script>" in (tmp_path / "a.html").read_text()


def test_a_missing_extra_gives_one_line(monkeypatch, capsys):
    monkeypatch.setattr(_extras, "find_spec", lambda _: None)
    assert run("scan", "model") == 1
    assert capsys.readouterr().err.count("pip install 'attnhead_ext[hf]'") == 1
