"""The check that a GPU gets at its first call, so that users need no step of their own."""

import fcntl
import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import IO
from weakref import WeakSet

import torch
from torch import Tensor

from attnhead_ext.kernels import _families, _verdict
from attnhead_ext.kernels._check import GpuCheck
from attnhead_ext.kernels._check_rows import FAILURES, UNFINISHED
from attnhead_ext.kernels._verdict import Setup, Verdict


class _TracingOfThread(threading.local):
    is_tracing = False


_thread = _TracingOfThread()
_one_check_at_a_time = threading.Lock()
_known: dict[Setup, Verdict] = {}  # each lasts for the process, recorded or not
_awaiting_backward: WeakSet[torch.UntypedStorage] = WeakSet()


def verdict_on(setup: Setup, device: int, runnable: list[str]) -> Verdict | None:
    """The recorded one, or else that of a check which this process runs or waits for.

    None where the check is left to a later call.
    """
    with _one_check_at_a_time:
        if _awaiting_backward:
            return None
        if (verdict := _known.get(setup) or _verdict.load(setup)) is None:
            if _must_wait():
                return None
            verdict = _by_one_process(partial(_checked, setup, device, runnable), setup)
        _known[setup] = verdict
        return verdict


@contextmanager
def tracing() -> Iterator[None]:
    """A kernel cannot tell that it runs for a tracer, which hides itself from what it calls."""
    outer, _thread.is_tracing = _thread.is_tracing, True
    try:
        yield
    finally:
        _thread.is_tracing = outer


def postpone_while_alive(row_state: Tensor) -> None:
    """Backward must get the kernels that its forward pass got before the check."""
    _awaiting_backward.add(row_state.untyped_storage())


def _must_wait() -> bool:
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or _thread.is_tracing


def _by_one_process(check: Callable[[], Verdict], setup: Setup) -> Verdict:
    """Processes that start together take turns at a lock file. The first leaves its outcome in it,
    so that the others need not try again even if it found nothing to record."""
    with ExitStack() as stack:
        try:
            setup.path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(setup.path.with_suffix(".lock").open("a+b", buffering=0))
            has_waited = _take(lock)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a fork may have the file open too
        except OSError:  # a folder that is read-only, or has no locks
            lock = None
        if lock is None:
            return check()
        if (verdict := _verdict.load(setup) or (_left_in(lock) if has_waited else None)) is None:
            lock.truncate(0)
            verdict = check()
            with suppress(OSError):
                lock.write(json.dumps(asdict(verdict)).encode())
        return verdict


def _take(lock: IO[bytes]) -> bool:
    """Returns whether another process had it."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return True
    return False


def _left_in(lock: IO[bytes]) -> Verdict | None:
    """None if that process died."""
    lock.seek(0)
    with suppress(ValueError, TypeError):
        return Verdict(**json.load(lock))
    return None


def _checked(setup: Setup, device: int, runnable: list[str]) -> Verdict:
    """Says so in one line, whose start explains the wait."""
    _say(f"attnhead_ext: checking the kernels before their first use on this {setup.gpu}... ")
    ending = "stopped"
    try:
        check = GpuCheck(device, is_quick=True, expected=setup)
        rows = list(check.run())
        verdict = check.verdict()
        unused = _families.passed_over(setup, verdict, runnable, override=None)
        fastest_first = (_families.SM90_FUSED, _families.SM80_FUSED, _families.BLOCKWISE)
        parts = [f"using {next((x for x in fastest_first if x not in unused), 'none of them')}"]
        parts += [f"{x.name} is {x.result} ({x.cause})" for x in rows if x.result in FAILURES]
        causes = [row.cause for row in rows if row.result == UNFINISHED]
        parts += [f"the check could not finish ({cause})" for cause in causes[:1]]
        parts += [_recorded(setup, verdict)] if check.has_decided() else []
        ending = "; ".join(parts)
        return verdict
    finally:
        _say(f"{ending}.\n")


def _recorded(setup: Setup, verdict: Verdict) -> str:
    try:
        _verdict.save(setup, verdict)
    except OSError as error:
        return f"the verdict lasts only for this process ({error})"
    return f"recorded in {setup.path}"


def _say(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # a daemon's may be closed, or None
        sys.stderr.write(text)
        sys.stderr.flush()
