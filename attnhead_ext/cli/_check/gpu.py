"""Checking the first GPU, a family at a time, and recording the verdict.

This process never starts CUDA itself. Workers do.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from attnhead_ext import kernels
from attnhead_ext.cli._check import worker
from attnhead_ext.cli._check.rows import FAILURES, FAULT, HANG, OK, UNFINISHED, Row
from attnhead_ext.kernels import families, verdicts

SECONDS_PER_FAMILY = 120
WORKER = [sys.executable, "-c", f"import sys, {worker.__name__} as w; w.main(*sys.argv[1:])"]


def why_not_run() -> str | None:
    if kernels.BUILD.nvcc is None:
        return "No CUDA kernel was run."
    if torch.version.cuda is None:
        return "They were not run: this torch is CPU-only, so it sees no GPU."
    if torch.cuda.device_count() == 0:
        return "They were not run: no GPU is present."
    return None


class GpuCheck:
    def __init__(self) -> None:
        self.setup: verdicts.Setup | None = None  # stays None if CUDA cannot start
        self.rows: dict[str, Row] = {}  # by family

    def run(self) -> Iterator[Row]:
        row, found = _run_worker(worker.PROBE)
        if row.result != OK:
            yield row
            return
        self.setup = verdicts.Setup(**found["setup"])
        for family in found["families"]:
            self.rows[family], _ = _run_worker(family)
            yield self.rows[family]

    def verdict(self) -> verdicts.Verdict:
        """A family that could not be checked to the end keeps an earlier failure."""
        assert self.setup is not None
        earlier = verdicts.load(self.setup)
        passed = [name for name, row in self.rows.items() if row.result == OK]
        failed = [
            name
            for name, row in self.rows.items()
            if row.result in FAILURES
            or (row.result == UNFINISHED and earlier is not None and name in earlier.failed)
        ]
        return verdicts.Verdict(passed, failed, (self.hopper_gain() or 0) > 1)

    def hopper_gain(self) -> float | None:
        """Its speed over the sm80 kernels'. Each was timed beside SDPA, whose time cancels out."""
        if families.SM90_FUSED not in self.rows or families.SM80_FUSED not in self.rows:
            return None
        hopper, usual = self.rows[families.SM90_FUSED].speeds, self.rows[families.SM80_FUSED].speeds
        gains = [a / b for x in hopper for a, b in zip(hopper[x], usual.get(x, ()), strict=False)]
        return geometric_mean(gains) if gains else None

    def record(self) -> Iterator[str]:
        """Saves the verdict, and yields sentences on what follows from it."""
        assert self.setup is not None
        verdict, gain = self.verdict(), self.hopper_gain()
        yield f"They ran on {self.setup.gpu}, with driver {self.setup.driver}."
        if families.SM90_FUSED in verdict.passed and gain is not None:
            hopper, others = families.SM90_FUSED, families.SM80_FUSED
            yield f"The {hopper} kernels ran at {gain:.2f}x the speed of {others}."
        try:
            verdicts.save(self.setup, verdict)
        except OSError as error:
            yield f"The verdict could not be recorded, so no choice of kernels changes: {error}."
            yield "XDG_CACHE_HOME can name another folder for it."
            return
        yield f"The verdict is recorded in {self.setup.path}."
        unused = families.passed_over(self.setup, list(self.rows), override=None)
        if families.SM90_FUSED not in unused:
            yield f"From now on, the {families.SM90_FUSED} kernels are the default on this GPU."
        if verdict.failed:
            yield f"From now on, no call on this GPU runs on: {', '.join(verdict.failed)}."


def _run_worker(name: str) -> tuple[Row, dict[str, Any]]:
    """Its row, and whatever else it found."""
    # Not from the checkout, whose source folder would hide the installed package.
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    package = str(Path(__file__).parents[3])
    environment = os.environ | {"PYTHONPATH": f"{package}{os.pathsep}{paths}"}
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "progress.json"), Path(folder, "log")
        worker.Worker(name, file).save(step="starting Python")
        with log.open("w") as output:
            try:
                status: int | None = subprocess.call(
                    [*WORKER, name, str(file)],
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=environment,
                    timeout=SECONDS_PER_FAMILY,
                )
            except subprocess.TimeoutExpired:
                status = None
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        progress = json.loads(file.read_text())
    row = Row(**progress["row"])
    if "step" in progress:  # it did not get to the end
        result, cause = _why_it_stopped(status, last_line)
        row.result = result if progress.get("is_ours") else UNFINISHED
        row.cause = f"{progress['step']}: {cause}"
    return row, progress


def _why_it_stopped(status: int | None, last_line: str) -> tuple[str, str]:
    if status is None:
        return HANG, f"no end within {SECONDS_PER_FAMILY} s"
    if status >= 0:
        return FAULT, last_line or f"exit status {status}"
    from_outside = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    return UNFINISHED if from_outside else FAULT, f"{signal.strsignal(-status)} {last_line}".strip()
