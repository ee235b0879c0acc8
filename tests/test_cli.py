import subprocess
import sys

import pytest
import torch

import emulator
from attnhead_ext import cli
from attnhead_ext.cli import _check, _hopper
from attnhead_ext.ops import _backend, _stages


@pytest.fixture
def _without_timing(monkeypatch):
    monkeypatch.setattr(_check._Family, "speedups", lambda _: [1.0, 1.0])


def test_check_prints_a_line_for_each_family(tmp_path):
    command = [sys.executable, "-m", "attnhead_ext", "check"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    for name in _backend.CPU_INSTRUCTION_SETS:
        for function in ("attention", "staged", "head_stats"):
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


@pytest.mark.usefixtures("_without_timing")
@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("print('fine')", "passed: fine. Set ATTNHEAD_KERNEL=sm90 to use them"),
        ("raise SystemExit('wrong results')", "failed: wrong results. Do not use them"),
        ("import os; os.abort()", "failed: exit status -6"),
        ("import time; time.sleep(600)", "did not finish in 2 s"),
    ],
)
def test_check_reports_the_hopper_kernels_trial(monkeypatch, capsys, selected, child, message):
    monkeypatch.setattr(_check, "_families", list)
    monkeypatch.setattr(_check, "_has_hopper", lambda: True)
    monkeypatch.setattr(_hopper, "_COMMAND", [sys.executable, "-c", child])
    monkeypatch.setattr(_hopper, "_SECONDS", 2)
    monkeypatch.setenv("ATTNHEAD_KERNEL", "sm90" if selected else "")
    assert cli.main(["check"]) == (selected and "passed" not in message)
    assert message in " ".join(capsys.readouterr().out.split())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the trial would get further")
def test_the_trials_process_gets_as_far_as_the_gpu():
    passed, message = _hopper.try_in_subprocess()
    assert not passed
    assert "CUDA" in message or "NVIDIA" in message


@pytest.mark.emulated
def test_the_trial_runs_every_hopper_kernel():
    with emulator.emulating(90), emulator.counting() as launches:
        assert "the usual kernels' speed" in _hopper.trial("cpu", 1, (1, 1, 16, 64))
    hoppers = {kernel for kernel in emulator.kernel_ptx(90) if "hopper_" in kernel}
    assert hoppers <= {launch.kernel for launch in launches}
