"""Whether the first GPU can be checked, and recording what the check found.

This process never starts CUDA itself.
"""

from collections.abc import Iterator

import torch

from attnhead_ext import kernels
from attnhead_ext.kernels import GpuCheck, families, verdicts


def why_not_run() -> str | None:
    if kernels.BUILD.nvcc is None:
        return "No CUDA kernel was run."
    if torch.version.cuda is None:
        return "They were not run: this torch is CPU-only, so it sees no GPU."
    if torch.cuda.device_count() == 0:
        return "They were not run: no GPU is present."
    return None


def record(check: GpuCheck) -> Iterator[str]:
    """Saves the verdict, and yields sentences on what follows from it."""
    assert check.setup is not None
    setup, verdict, gain = check.setup, check.verdict(), check.hopper_gain()
    yield f"They ran on {setup.gpu}, with driver {setup.driver}."
    if families.SM90_FUSED in verdict.passed and gain is not None:
        hopper, others = families.SM90_FUSED, families.SM80_FUSED
        yield f"The {hopper} kernels ran at {gain:.2f}x the speed of {others}."
    if not check.has_decided():
        yield "No verdict is recorded, because the check could not finish."
        return
    try:
        verdicts.save(setup, verdict)
    except OSError as error:
        yield f"The verdict could not be recorded, so no choice of kernels changes: {error}."
        yield "XDG_CACHE_HOME can name another folder for it."
        return
    yield f"The verdict is recorded in {setup.path}."
    unused = families.passed_over(setup, verdict, list(check.rows), override=None)
    if families.SM90_FUSED not in unused:
        yield f"From now on, the {families.SM90_FUSED} kernels are the default on this GPU."
    if verdict.failed:
        yield f"From now on, no call on this GPU runs on: {', '.join(verdict.failed)}."
