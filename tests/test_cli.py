import subprocess
import sys

import pytest
import torch

from attnhead_ext import cli
from attnhead_ext.cli import _check
from attnhead_ext.ops import _backend, _stages


@pytest.fixture
def _without_timing(monkeypatch):
    monkeypatch.setattr(_check._Family, "speedups", lambda _: [1.0, 1.0])


def test_check_prints_a_line_for_each_family(tmp_path):
    command = [sys.executable, "-m", "attnhead_ext", "check"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    for name in _backend.CPU_INSTRUCTION_SETS:
        for function in ("attention", "staged"):
            (line,) = (line for line in lines if line.startswith(f"cpu {name} {function} "))
            assert line.split()[-1] == "ok"


@pytest.mark.usefixtures("_without_timing")
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_check_fails_on_a_wrong_kernel(monkeypatch, capsys, factor):
    right = _stages._softmax_backward
    monkeypatch.setattr(_stages, "_softmax_backward", lambda *a: right(*a).mul_(factor))
    assert cli.main(["check"]) == 1
    assert "Wrong results from: cpu" in capsys.readouterr().out


@pytest.mark.usefixtures("_without_timing")
@pytest.mark.parametrize(("built", "message"), [(False, "were not built"), (True, "no GPU")])
def test_check_says_why_cuda_did_not_run(monkeypatch, capsys, built, message):
    monkeypatch.setattr(_backend, "BUILT_WITH_CUDA", built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["check"]) == 0
    assert message in " ".join(capsys.readouterr().out.split())
