"""`attnhead check` on an emulated GPU. Run as a program, this file is the check's worker."""

import itertools
import json
import os
import re
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import emulator
from attnhead_ext.cli._check import cases, cpu, gpu, launches, speed, worker
from attnhead_ext.kernels import _backend, _families
from emulator import streams

# A pattern in a kernel's PTX, and what takes its place.
_FAULTS = {
    "wrong result": (r"ex2\.approx(\.ftz)?\.f32", "neg.f32"),
    "stray read": (r"(cp\.async\.cg\.shared\.global\s+\[[^]]+\], \[[^]+]+)", r"\1+1073741824"),
    "hang": (r"\n\s*ret;", "\nFOREVER: bra FOREVER;"),
}


@contextmanager
def checking(architecture=90, *, cases_each=1, families=None, faults=None, speeds=None):
    """Inside, the command checks an emulated GPU, and not the CPU.

    `faults` and `speeds` are by family. The emulator cannot be timed, so speeds default to 1.
    """
    emulator.load()  # not on a worker's clock
    plan = [architecture, cases_each, families, faults or {}, speeds or {}]
    command = [sys.executable, __file__, json.dumps(plan)]
    with (
        mock.patch.multiple(gpu, WORKER=command, SECONDS_PER_FAMILY=900, why_not_run=lambda: None),
        mock.patch.object(cpu, "_FUNCTIONS", {}),
    ):
        yield


def _plant(fault, family, architecture, stack):
    if fault == "crash":
        cases.Case.run = lambda *_: os.abort()
    elif fault == "full GPU":
        cases.Case.run = mock.Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    else:
        with emulator.counting() as launched, _backend.only_family(family):
            next(cases.cases_of(family)).run(torch.device("cpu"), cases.SMALL)
        kernel = next(x.kernel for x in launched if x.tensor_core_operations)
        ptx, changes = re.subn(*_FAULTS[fault], emulator.kernel_ptx(architecture)[kernel])
        assert changes
        stack.enter_context(emulator.replacing(kernel, ptx))


def _work(plan, name, progress_file):
    architecture, cases_each, families, faults, speeds = json.loads(plan)
    every_case = cases.cases_of
    cases.cases_of = lambda family: itertools.islice(every_case(family), cases_each)
    speed.TimedCall.speeds = lambda *_: [speeds.get(name, 1.0)] * 2
    launches._keep_busy = lambda _: None
    if families:
        _families.runnable = lambda *_: families
    with emulator.emulating(architecture), streams.standing_in(), ExitStack() as stack:
        if name in faults:
            _plant(faults[name], name, architecture, stack)
        worker.main(name, progress_file, "cpu", cases.SMALL)


if __name__ == "__main__":
    _work(*sys.argv[1:])
