"""The self-check on an emulated GPU. Run as a program, this file is the check's child."""

import itertools
import json
import os
import re
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import attnhead_ext as ah
import emulator
from attnhead_ext import kernels
from attnhead_ext._accuracy import value_and_gradients
from attnhead_ext.cli._check import cpu, gpu
from attnhead_ext.kernels import _backend, _check, _families, _verdict
from attnhead_ext.selfcheck import cases, large_calls, launches, suites, worker
from emulator import streams
from machine_code import short_name
from targets import Target, assert_attention_accurate

HOPPER = emulator.setup_of(90)
BOTH_FUSED = [_families.SM90_FUSED, _families.SM80_FUSED]
ON_HOPPER, ON_SM80 = {"hopper_forward", "hopper_backward"}, {"fused_forward", "fused_backward"}

# A pattern in a kernel's PTX, and what takes its place.
_FAULTS = {
    "wrong result": (r"ex2\.approx(\.ftz)?\.f32", "neg.f32"),
    "stray read": (r"(cp\.async\.cg\.shared\.global\s+\[[^]]+\], \[[^]+]+)", r"\1+1073741824"),
    "hang": (r"\n\s*ret;", "\nFOREVER: bra FOREVER;"),
}


@contextmanager
def checking(architecture=90, *, cases_each=1, families=None, faults=None, speeds=None, **others):
    """Inside, a check runs on an emulated GPU, and the command leaves out the CPU.

    `faults` and `speeds` are by family. The emulator cannot be timed, so speeds default to 1. Of
    the busy calls, so many run as `busy_calls` says, by default none. `delays` are the seconds
    that starting and each case take. Each child adds a line to the file `roll`.
    """
    emulator.load()  # not on a child's clock
    plan = {"architecture": architecture, "cases_each": cases_each, "families": families}
    plan |= {"faults": faults or {}, "speeds": speeds or {}} | others
    with (
        mock.patch.multiple(_check, CHILD=[__file__, json.dumps(plan)], SECONDS_PER_CASE=600),
        mock.patch.object(gpu, "why_not_run", return_value=None),
        mock.patch.object(cpu, "_FUNCTIONS", {}),
    ):
        yield


def record(failed=(), is_faster=True, setup=HOPPER):
    passed = [name for name in _families.FAMILIES if name not in failed]
    _verdict.save(setup, _verdict.Verdict(passed, list(failed), is_faster))


def kernels_of_a_call(queries=20):
    """Those that multiply on tensor cores, in a training step or, for one query, in decoding."""
    inputs = Target("host").qkv(queries, 20, 64, torch.float16)
    with emulator.counting() as launched:
        ah.attention(*inputs) if queries == 1 else value_and_gradients(
            ah.attention, inputs, inputs[0]
        )
    assert_attention_accurate(ah.attention, inputs)
    return {short_name(launch.kernel) for launch in launched if launch.tensor_core_operations}


def kernels_of_a_new_program(variable=None, queries=20, architecture=90):
    with emulator.emulating(architecture, kernel=variable):
        return kernels_of_a_call(queries)


def _with_one_wrong_run(is_that_run):
    """As a race would make it: one element of one run's output is off."""
    attention, count = ah.attention, itertools.count()

    def spoiled(q, *others, **options):
        out = attention(q, *others, **options)
        if "softcap" in options and is_that_run(next(count), q):  # only large calls name it
            out = out + (torch.arange(out.numel()).view(out.shape) == out.numel() - 1)
        return out

    return mock.patch.object(ah, "attention", spoiled)


def _plant(fault, family, architecture, stack):
    if fault == "crash":
        stack.enter_context(
            mock.patch.object(cases, "_with_gradients", side_effect=lambda *_: os.abort())
        )
    elif fault == "full GPU":
        full = RuntimeError("CUDA error: out of memory")
        stack.enter_context(mock.patch.object(cases, "_with_gradients", side_effect=full))
    elif fault == "race":
        stack.enter_context(_with_one_wrong_run(lambda run, _: run == 2))
    elif fault == "wrong when timed":
        stack.enter_context(_with_one_wrong_run(lambda run, q: run > 0 and not q.requires_grad))
    else:
        with emulator.counting() as launched:
            next(suites.cases_of(family)).run(torch.device("cpu"), cases.SMALL)
        kernel = next(x.kernel for x in launched if x.tensor_core_operations)
        ptx, changes = re.subn(*_FAULTS[fault], emulator.kernel_ptx(architecture)[kernel])
        assert changes
        stack.enter_context(emulator.replacing(kernel, ptx))


def _work(
    architecture, cases_each, families, faults, speeds, busy_calls=0, delays=(0, 0), roll=None
):
    if roll:
        with Path(roll).open("a") as file:
            print(os.getpid(), file=file)
    time.sleep(delays[0])
    every_case, every_busy_call, check = suites.cases_of, suites.busy_calls, worker.Worker._check
    at_once = cases._with_gradients

    def planted_times(calls, *_):
        calls[0]()
        return 1.0, speeds.get(_backend._only_family, 1.0)

    def with_faults(self, family, *others):
        with ExitStack() as stack:
            if family in faults:
                _plant(faults[family], family, architecture, stack)
            check(self, family, *others)

    suites.cases_of = lambda *given: itertools.islice(every_case(*given), cases_each)
    suites.busy_calls = lambda *given: itertools.islice(every_busy_call(*given), busy_calls)
    for family, calls in suites.TIMED_CALLS.items():
        small = [
            replace(x, batch=1, heads=x.heads // x.kv_heads, kv_heads=1, tokens=40) for x in calls
        ]
        suites.TIMED_CALLS[family] = small
    large_calls.time_interleaved, worker.Worker._check = planted_times, with_faults
    cases._with_gradients = lambda *given: time.sleep(delays[1]) or at_once(*given)
    worker.placement = lambda *_: (torch.device("cpu"), cases.SMALL)
    launches._keep_busy = lambda _: None
    kernels.BUILD = replace(kernels.BUILD, architectures=["7.5", "8.0", "9.0"])
    torch.cuda.get_device_capability = lambda: divmod(architecture, 10)
    if families:
        _families.runnable = lambda *_: families
    with emulator.emulating(architecture), streams.standing_in():
        worker.main()


if __name__ == "__main__":
    _work(**json.loads(sys.argv[1]))
