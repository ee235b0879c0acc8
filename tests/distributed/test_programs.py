"""Whole programs: the examples, and the checks that need several processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import models

ROOT = Path(__file__).resolve().parents[2]


def run(script, ranks=None, arguments=()):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *([*launcher, f"--nproc-per-node={ranks}"] if ranks else [])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, ROOT / script, *arguments],
        capture_output=True,
        text=True,
        env=environment,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_several_ranks_give_the_result_of_one(ranks):
    checks = (ROOT / "tests/support/ranks.py").read_text().count("\ndef check_")
    assert run("tests/support/ranks.py", ranks).count("passed") == ranks * checks > 0


@pytest.mark.slow
def test_tools_on_two_ranks_give_the_results_of_one(tmp_path):
    checks = (ROOT / "tests/support/model_ranks.py").read_text().count("\ndef check_")
    assert run("tests/support/model_ranks.py", 2, [tmp_path]).count("passed") == 2 * checks > 0


@pytest.mark.slow
def test_the_distributed_example():
    errors = re.findall(r"largest difference (\S+)", run("examples/distributed.py", 2))
    assert len(errors) == 2
    assert all(float(error) < 1e-5 for error in errors)


@pytest.mark.slow
def test_the_heads_of_a_sharded_model():
    models.tokenizer("distilbert/distilgpt2")
    printed = run("examples/sharded_model.py", 2)
    assert "Induction heads: 3.10 3.2 4.9" in printed
    assert "over 2 examples" in printed


@pytest.mark.slow
def test_an_induction_head_forms(tmp_path):
    printed = run("examples/induction.py", arguments=["-o", tmp_path / "plot.png"])
    scores = re.findall(r"induction score (\S+)", printed)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert float(scores[0]) < 0.1
    assert float(scores[-1]) > 0.5


@pytest.mark.slow
def test_a_long_document_is_remembered():
    models.tokenizer(models.SMOLLM2)  # which skips the test without a network
    cook, safe = run("examples/long_document.py").splitlines()[-2:]
    assert "Ingrid" in cook
    assert "teapot" in safe


@pytest.mark.slow
def test_an_answer_is_knocked_out_and_steered():
    models.tokenizer(models.SMOLLM2)
    lines = dict(line.split(": ", 1) for line in run("examples/steering.py").splitlines())
    kept = {label for label, answer in lines.items() if "violin" in answer}
    assert kept == {"As it is", "Random heads knocked out", "Random heads steered"}
    assert "walrus" in lines["Steered"]


@pytest.mark.slow
def test_the_indirect_object_circuit_is_found(tmp_path):
    models.tokenizer(models.GPT2)
    printed = run("examples/indirect_objects.py", arguments=["-o", tmp_path])
    found = [set(line.split(": ")[1].split()) for line in printed.splitlines()[:4]]
    assert found[:2] == [{"9.9", "9.6", "10.0"}, {"10.7", "11.10"}]
    assert found[2] == {"7.3", "7.9", "8.6", "8.10"}
    assert "5.5" in found[3]
    assert all(
        (tmp_path / x).read_bytes().startswith(b"\x89PNG") for x in ("paths.png", "edges.png")
    )
