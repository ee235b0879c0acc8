"""Checking a GPU from outside: a child process runs the cases, and this one watches the clock.

So a fault or a hang costs one family's row, and the caller's CUDA context is never touched. The
child is attnhead_ext.selfcheck, which reports each step as a line of JSON.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from statistics import geometric_mean
from typing import Any

from attnhead_ext.kernels import _verdict
from attnhead_ext.kernels._check_rows import FAILURES, FAULT, HANG, OK, UNFINISHED, Row
from attnhead_ext.kernels._families import SM80_FUSED, SM90_FUSED
from attnhead_ext.kernels._verdict import Setup, Verdict

CHILD = ["-m", "attnhead_ext.selfcheck"]  # Python's arguments
# A case takes milliseconds, and gets this long from its launch. On a slow machine it gets so many
# times as long as the child took to start.
SECONDS_PER_CASE, START_UPS_PER_CASE = 30, 5
# For starting, for the reference, and for kernels that the driver must compile first.
SECONDS_PER_OTHER_STEP = 600
_TICK = 0.25  # seconds


class GpuCheck:
    def __init__(
        self, device: int = 0, is_quick: bool = False, expected: Setup | None = None
    ) -> None:
        """Without `expected`, the child says which GPU it is."""
        self.setup = expected  # may stay None, if CUDA cannot start
        self.rows: dict[str, Row] = {}  # by family
        self._arguments = {"device": device, "is_quick": is_quick}
        self._has_ended = False

    def run(self) -> Iterator[Row]:
        """One child checks family after family. After any trouble, a new one goes on."""
        while True:
            with ExitStack() as stack:
                try:
                    child = _Child(stack, self._arguments | {"skipped": list(self.rows)})
                    setup, families = child.await_start()
                    if self.setup not in (None, setup):
                        raise ChildProcessError(f"a new process sees {setup}, not {self.setup}")
                except OSError as error:
                    yield Row("cuda", UNFINISHED, str(error))
                    return
                self.setup = setup
                for family in [x for x in families if x not in self.rows]:
                    self.rows[family] = child.next_row(family)
                    yield self.rows[family]
                    if self.rows[family].result != OK:
                        break
            if len(self.rows) == len(families):
                self._has_ended = True
                return

    def verdict(self) -> Verdict:
        """A family that could not be checked to the end keeps an earlier failure."""
        assert self.setup is not None
        earlier = _verdict.load(self.setup)
        passed = [name for name, row in self.rows.items() if row.result == OK]
        failed = [name for name, row in self.rows.items() if row.result in FAILURES]
        failed += [x for x in (earlier.failed if earlier else ()) if x not in passed + failed]
        return Verdict(passed, failed, (self.hopper_gain() or 0) > 1)

    def has_decided(self) -> bool:
        """Whether the verdict is worth recording: a record keeps later processes from checking.

        A failure is never lost, since it is what keeps a wrong kernel from running.
        """
        results = {row.result for row in self.rows.values()}
        return (results == {OK} and self._has_ended) or not results.isdisjoint(FAILURES)

    def hopper_gain(self) -> float | None:
        """Its speed over the sm80 kernels'. Each was timed beside SDPA, whose time cancels out."""
        if SM90_FUSED not in self.rows or SM80_FUSED not in self.rows:
            return None
        hopper, usual = self.rows[SM90_FUSED].speeds, self.rows[SM80_FUSED].speeds
        gains = [a / b for x in hopper for a, b in zip(hopper[x], usual.get(x, ()), strict=False)]
        return geometric_mean(gains) if gains else None


class _Child:
    """It ends with `stack`. It also ends by itself if this process dies, which closes its input."""

    def __init__(self, stack: ExitStack, arguments: dict[str, Any]) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise ChildProcessError("this program has no Python to start")
        # The package's own folder comes first, and the working directory is empty: a checkout's
        # source folder must not hide the installed package.
        paths = [str(Path(__file__).parents[2]), *(os.path.abspath(x) for x in sys.path if x)]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log = Path(folder, "log")
        self._process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, *CHILD, json.dumps(arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("w")),
                cwd=folder,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            )
        )
        self._reports: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        reader = threading.Thread(target=self._read_reports, daemon=True)
        reader.start()
        stack.callback(reader.join)
        stack.callback(self._process.kill)
        self._seconds_per_case: float = SECONDS_PER_OTHER_STEP

    def await_start(self) -> tuple[Setup, list[str]]:
        """The GPU, and the families that it can be given."""
        began = time.monotonic()
        if (report := self._next_report(SECONDS_PER_OTHER_STEP)) is None:
            _, cause = self._why_it_stopped(SECONDS_PER_OTHER_STEP)
            raise ChildProcessError(f"starting a process: {cause}")
        if "setup" not in report:
            raise ChildProcessError(report["row"]["cause"])
        if not report["compiles_at_launch"]:
            start_up = time.monotonic() - began
            self._seconds_per_case = max(SECONDS_PER_CASE, START_UPS_PER_CASE * start_up)
        return Setup(**report["setup"]), report["families"]

    def next_row(self, family: str) -> Row:
        last: dict[str, Any] = {
            "row": {"name": f"cuda {family}"},
            "step": "start",
            "is_ours": False,
        }
        while "step" in last:
            seconds = self._seconds_per_case if last["is_ours"] else SECONDS_PER_OTHER_STEP
            if (report := self._next_report(seconds)) is None:
                row, (result, cause) = Row(**last["row"]), self._why_it_stopped(seconds)
                row.result = result if last["is_ours"] else UNFINISHED
                row.cause = f"{last['step']}: {cause}"
                return row
            last = report
        return Row(**last["row"])

    def _read_reports(self) -> None:
        for line in self._process.stdout or ():
            with suppress(ValueError):  # whatever else a library prints
                if isinstance(report := json.loads(line), dict) and "row" in report:
                    self._reports.put(report)
        self._process.wait()
        self._reports.put(None)

    def _next_report(self, seconds: float) -> dict[str, Any] | None:
        """It counts ticks and reads no clock, so a job that is suspended loses no time."""
        for _ in range(int(seconds / _TICK) + 1):
            with suppress(Empty):
                return self._reports.get(timeout=_TICK)
        return None

    def _why_it_stopped(self, seconds: float) -> tuple[str, str]:
        status = self._process.returncode
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        if status is None:
            return HANG, f"no end within {seconds:.0f} s"
        if status >= 0:
            return FAULT, last_line or f"exit status {status}"
        from_outside = -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        cause = f"{signal.strsignal(-status)} {last_line}".strip()
        return UNFINISHED if from_outside else FAULT, cause
