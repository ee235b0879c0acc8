import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from attnhead_ext import cli, kernels
from attnhead_ext.autograd import _stages
from attnhead_ext.cli._check import cpu, gpu
from attnhead_ext.selfcheck import large_calls


@pytest.fixture
def _without_timing(monkeypatch):
    monkeypatch.setattr(large_calls.Runs, "speeds", lambda *_: [1.0, 1.0])


def test_check_prints_a_line_for_each_family(tmp_path):
    command = [sys.executable, "-m", "attnhead_ext", "check"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    for name in kernels.CPU_INSTRUCTION_SETS:
        for function in ("attention", "staged", "head_stats"):
            (line,) = (line for line in lines if line.startswith(f"cpu {name} {function} "))
            assert line.split()[-1] == "ok"


@pytest.mark.usefixtures("_without_timing")
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_check_fails_on_a_wrong_kernel(monkeypatch, capsys, factor):
    monkeypatch.setattr(gpu, "why_not_run", lambda: "Left out.")
    right = _stages._softmax_gradient
    monkeypatch.setattr(_stages, "_softmax_gradient", lambda *a: right(*a).mul_(factor))
    assert cli.main(["check", "--json"]) == 1
    printed = capsys.readouterr()
    assert "Wrong results from: cpu" in printed.err
    rows = json.loads(printed.out, parse_constant=pytest.fail)["rows"]
    assert all((row["result"] == "WRONG") == ("staged" in row["name"]) for row in rows)


@pytest.mark.parametrize(
    ("nvcc", "left_out", "message"),
    [(None, "The reason.", "The reason. No CUDA kernel was run"), ("12.4", "", "were not run")],
)
def test_check_says_why_cuda_did_not_run(monkeypatch, capsys, nvcc, left_out, message):
    monkeypatch.setattr(cpu, "_FUNCTIONS", {})
    monkeypatch.setattr(kernels, "BUILD", replace(kernels.BUILD, nvcc=nvcc, left_out=left_out))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cli.main(["check"]) == 0
    assert message in " ".join(capsys.readouterr().out.split())


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA would start")
def test_a_gpu_that_cannot_start_is_a_row_with_its_cause(monkeypatch, capsys, tmp_path):
    """As with a driver that is too old: torch counts the GPU, and raises when it is used."""
    monkeypatch.setattr(cpu, "_FUNCTIONS", {})
    monkeypatch.setattr(gpu, "why_not_run", lambda: None)
    assert cli.main(["check", "--json", str(tmp_path / "report.json")]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    (row,) = report["rows"]
    assert (row["name"], row["result"]) == ("cuda", "UNFINISHED")
    assert "CUDA" in row["cause"].removeprefix("starting CUDA") or "NVIDIA" in row["cause"]
    assert report["versions"]["torch"] == torch.__version__
    assert row["cause"] in capsys.readouterr().out
    assert not (tmp_path / "cache").exists()


def test_a_bad_path_for_the_report_is_refused_first(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(cpu, "check_cpu", pytest.fail)
    assert cli.main(["check", "--json", str(tmp_path / "missing" / "report.json")]) == 1
    assert "No such file" in capsys.readouterr().err
