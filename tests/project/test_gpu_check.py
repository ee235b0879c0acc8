"""The parts of benchmarks/gpu_check.sh that need no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

import attention
import gpu_check
import small_cases
from gpu_check import Stage


@pytest.mark.parametrize("hopper", [False, True])
def test_the_time_limits_add_up_to_under_8_minutes(hopper):
    stages = gpu_check.merged(gpu_check.stages(rehearsal=False, hopper=hopper))
    assert sum(s.seconds * (1 if s.together else len(s.rows)) for s in stages) < 8 * 60


def test_it_asks_for_families_and_back_ends_that_exist():
    assert tuple(gpu_check.FAMILIES) == tuple(small_cases.FAMILIES)
    assert tuple(attention.SDPA_BACKENDS) == gpu_check.SDPA_BACKENDS


def test_the_sweep_has_every_choice_of_the_table():
    table = (gpu_check.ROOT / "csrc/cuda/sm90/tuning.h").read_text()
    assert table.count("{{{{") == gpu_check.HOPPER_CHOICES


@pytest.mark.parametrize("together", [False, True])
def test_a_hang_or_a_crash_costs_only_its_own_row(together, tmp_path):
    rows = {"hang": "sleep 600; echo late", "crash": "kill -SEGV $$", "fine": "echo one; echo two"}
    outcomes = list(gpu_check.run_stage(Stage("", 2, rows, together), tmp_path))
    assert [outcome.verdict for outcome in outcomes] == ["TIMED OUT", "FAILED", "ok"]
    assert outcomes[-1].last_line == "two"


def test_a_failed_build_ends_the_run(monkeypatch, tmp_path):
    stages = [Stage("build", 9, {"build": "false"}), Stage("tests", 9, {"tests": "true"})]
    monkeypatch.setattr(gpu_check, "stages", lambda *_: stages)
    assert gpu_check.main([str(tmp_path)]) == 1
    assert "FAILED" in (tmp_path / "summary.txt").read_text()
    assert not (tmp_path / "tests.log").exists()


@pytest.mark.slow
def test_the_script_rehearses_one_stage_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    script = gpu_check.ROOT / "benchmarks" / "gpu_check.sh"
    subprocess.run([script, "out", "--rehearse", "--stages", "ceilings"], cwd=tmp_path, check=True)
    summary = (tmp_path / "out" / "summary.txt").read_text()
    assert "nothing here ran on a GPU" in summary
    assert "GFLOP/s" in summary
