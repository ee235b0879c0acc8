"""Checking the CPU kernels, on each instruction set that this processor has."""

from collections.abc import Iterator

import torch

from attnhead_ext import kernels
from attnhead_ext.kernels import OK, WRONG, Row
from attnhead_ext.selfcheck import Case, Job, LargeCall, Size

_FUNCTIONS = {"attention": Job.TRAINING, "staged": Job.STAGES, "head_stats": Job.STATISTICS}
_SIZE = Size(batch=2, kv_heads=2, queries=113, keys=203, cached_keys=0)


def check_cpu() -> Iterator[Row]:
    device, dtype, dim = torch.device("cpu"), torch.float32, 64
    for instruction_set in kernels.CPU_INSTRUCTION_SETS:
        for function, job in _FUNCTIONS.items():
            case, timed = Case(job, dtype, dim), LargeCall(job, dtype, 1, 8, 8, 512, dim)
            row = Row(f"cpu {instruction_set} {function} float32")
            with kernels.cpu_instruction_set(instruction_set):
                compare, runs = case.run(device, _SIZE), timed.prepared(device)
                row.speeds[str(timed)] = runs.speeds()
            found = [compare(), runs.errors()]
            for errors in found:
                row.add_case(*errors.largest())
            row.result = OK if all(errors.passed for errors in found) else WRONG
            yield row
