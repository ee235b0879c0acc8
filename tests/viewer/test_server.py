"""What the server answers, and to whom."""

import json
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from torch.testing import assert_close

import any_models
import attnhead_ext as ah
import models
from attnhead_ext.viewer import Reading, documents
from commands import saved


def ask(address, question="", given=None, **headers):
    data = None if given is None else json.dumps(given).encode()
    request = Request(
        address.replace("/?", f"/{question}?"), data, {"Content-Type": "application/json"} | headers
    )
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def test_only_its_own_page_is_answered(serve, tmp_path):
    address, row = serve(saved(tmp_path, "gpt2"), "w1 w2"), {"head": "0.0", "query": 1, "number": 1}
    assert address.startswith("http://127.0.0.1:")
    assert ask(address, "row", row)[0] == 200
    assert ask(address.partition("key=")[0])[0] == 403
    assert ask(address + "x", "row", row)[0] == 403
    assert ask(address, "row", row, Origin="http://example.com")[0] == 403
    assert ask(address, Host="example.com")[0] == 400


def test_a_wrong_question_is_refused_and_changes_nothing(serve, tmp_path):
    address = serve(saved(tmp_path, "gpt2"), "w1 w2")
    cells = {"head": "0.0", "queries": [0, 3], "keys": [0, 3], "pool": 1, "number": 1}
    before = ask(address, "cells", cells)
    for question, given, message in (
        ("cells", cells | {"keys": [0, 4]}, "no token 3"),
        ("cells", cells | {"pool": 0}, "cells along a side"),
        ("cells", cells | {"head": "7.0"}, "no head 7.0"),
        ("cells", cells | {"number": 0}, "changed elsewhere"),
        ("read", {"texts": ["w1 " * 100_000], "off": [], "number": 1}, "300,000 characters"),
        ("read", {"texts": [" "], "off": [], "number": 1}, "is empty"),
        ("read", {"texts": ["w3"], "off": [], "number": 0}, "changed elsewhere"),
        ("read", {"texts": "w3", "off": {}, "number": 1}, "lists of strings"),
        ("cells", cells | {"pool": 1.5}, "cells along a side"),
        ("cells", cells | {"pool": 10**30}, "cells along a side"),
        ("row", {"head": "0.0", "query": 1, "scope": 3, "number": 1}, "no scope"),
        ("weighed", {"query": [0, 1], "side": 0, "keys": [[0, 10**400]], "number": 1}, "error"),
        ("row", [], "error"),
        ("read", {"texts": None, "off": ["0.9"], "number": 1}, "no head 0.9"),
    ):
        status, answer = ask(address, question, given)
        assert status in (400, 409)
        assert message in answer
    assert ask(address, "cells", cells) == before


def test_a_text_that_the_model_fails_on_leaves_the_page_working(serve, tmp_path):
    folder = saved(tmp_path, "gpt2")
    model = models.small("gpt2")
    model.resize_token_embeddings(50)  # fewer than the tokenizer has
    model.save_pretrained(folder)
    address, row = serve(folder, "w1 w2"), {"head": "0.0", "query": 1, "number": 1}
    before = ask(address, "row", row)
    assert ask(address, "read", {"texts": ["w80"], "off": [], "number": 1})[0] == 400
    assert ask(address, "row", row) == before


def test_the_command_serves_a_file(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffw1 w2\r\nw3".encode())
    command = [sys.executable, "-m", "attnhead_ext", "view", saved(tmp_path / "in", "llama")]
    with subprocess.Popen(
        [*command, "--file", tmp_path / "a.txt"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert (
                '"labels": ["[CLS]", "w1", " w2", "\\nw3"]'
                in ask(process.stdout.readline().split()[1])[1]
            )
        finally:
            process.terminate()


def test_cells_are_pooled_from_the_whole_pattern():
    model, tokens = models.small("mistral", sliding_window=90), torch.randint(97, (1, 601))
    pattern = model(tokens, output_attentions=True).attentions[1][0, 2].detach()
    reading = Reading(ah.attach(model)._attached, documents.of_tokens(tokens))
    cells = reading.cells("1.2", range(300, 601), range(200, 500), 3)
    assert cells.shape == (101, 100)
    assert_close(cells[0, 30], pattern[300:303, 290:293].sum() / 3)
    assert_close(reading.cells("1.2", range(601), range(601), 3).sum(1), torch.ones(201))


def test_a_model_of_ones_own_is_viewed_too(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(saved(tmp_path, "gpt2"))
    heads = ah.attach(any_models.small_gpt(), any_models.tokens())
    heads.view("w1 w2 w3", tokenizer).save(tmp_path / "a.html")
    assert '"2.5": {"weights"' in (tmp_path / "a.html").read_text()
    with pytest.raises(ValueError, match="has 41 tokens, and the model takes 40"):
        heads.view("w1 " * 40, tokenizer)
