"""The parts of benchmarks/gpu_check.sh that need no GPU."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import attention
import gpu_check
import small_cases
from gpu_check import FAILED, NOT_MEASURED, OK, TIMED_OUT, Runner, Stage


def outcomes(*stages, seconds=60):
    found = Runner({}, time.monotonic() + seconds).outcomes(stages)
    return {outcome.row: outcome for outcome in found}


def test_results_and_speed_fit_a_run_even_at_their_limits():
    """But for the sm80 kernels' speed, which comes last of them."""
    stages = [
        x for x in gpu_check.stages(False, True) if x.name in ("build", "check", "tests", "speed")
    ]
    limits = [x.seconds for x in stages for _ in ([0] if x.together else x.rows)]
    assert sum(limits[:-2]) <= gpu_check.SECONDS_IN_ALL < 10 * 60
    assert list(stages[-1].rows)[:2] == ["hopper against cudnn", "hopper against flash"]


def test_another_gpu_leaves_out_only_hoppers_rows():
    left_out = [row for stage in gpu_check.stages(False, False) for row in stage.left_out]
    every = [row for stage in gpu_check.stages(False, True) for row in stage.rows]
    assert left_out == [row for row in every if "hopper" in row] != []


def test_it_runs_every_folder_that_has_tests_for_a_gpu():
    uses_a_target = re.compile(r"def test_\w+\([^)]*\btarget\b[,)]|mark\.gpu")
    files = (x for x in gpu_check.ROOT.glob("tests/*/test_*.py") if x.name != "test_gpu_check.py")
    folders = {f"tests/{x.parent.name}" for x in files if uses_a_target.search(x.read_text())}
    assert folders == set(gpu_check.TEST_FOLDERS)


def test_it_asks_for_families_and_back_ends_that_exist():
    assert tuple(gpu_check.FAMILIES) == tuple(small_cases.FAMILIES)
    assert tuple(attention.SDPA_BACKENDS) == gpu_check.SDPA_BACKENDS


def test_the_sweep_has_every_choice_of_the_table():
    table = (gpu_check.ROOT / "csrc/cuda/sm90/tuning.h").read_text()
    assert table.count("{{{{") == gpu_check.HOPPER_CHOICES


@pytest.mark.parametrize("together", [False, True])
def test_a_hang_or_a_crash_costs_only_its_own_row(together):
    rows = {"hang": "sleep 600; echo late", "crash": "kill -SEGV $$", "fine": "echo one; echo two"}
    found = outcomes(Stage("", 2, rows, together))
    assert [found[row].verdict for row in rows] == [TIMED_OUT, FAILED, OK]
    assert found["fine"].last_line == "two"
    assert (list(found)[-1] == "hang") == together  # each comes as it ends


def test_what_could_not_run_is_not_measured():
    rows = {
        "no tool": "PATH=/none; compute-sanitizer",
        "refused": "echo '========= Error: Device not supported'; exit 1",
        "cut short": "sleep 600",
        "too late": "true",
    }
    found = outcomes(Stage("", 600, rows), seconds=3)
    assert {outcome.verdict for outcome in found.values()} == {NOT_MEASURED}


def test_a_failed_build_ends_the_run(monkeypatch, tmp_path):
    stages = [Stage("build", 9, {"build": "false"}), Stage("tests", 9, {"tests": "echo ran"})]
    monkeypatch.setattr(gpu_check, "stages", lambda *_: stages)
    assert gpu_check.main([str(tmp_path)]) == 1
    build, tests = (tmp_path / "summary.txt").read_text().splitlines()
    assert (FAILED in build, NOT_MEASURED in tests) == (True, True)
    assert "ran" not in (tmp_path / "log.txt").read_text()


@pytest.mark.slow
def test_the_script_rehearses_one_stage_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    script = gpu_check.ROOT / "benchmarks" / "gpu_check.sh"
    subprocess.run([script, "out", "--rehearse", "--stages", "ceilings"], cwd=tmp_path, check=True)
    summary = (tmp_path / "out" / "summary.txt").read_text()
    assert "nothing here ran on a GPU" in summary
    assert "GFLOP/s" in summary
    assert {x.name for x in (tmp_path / "out").iterdir()} == {"summary.txt", "log.txt"}
