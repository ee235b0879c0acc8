"""Trying the Hopper kernels in a process of their own, where a hang or a fault harms nothing."""

import os
import subprocess
import sys
from functools import partial

import torch

from attnhead_ext import reference
from attnhead_ext._accuracy import measure_errors, value_and_gradients
from attnhead_ext._timing import time_interleaved
from attnhead_ext.ops import _backend
from attnhead_ext.ops._attention import attention

_SECONDS = 120
_COMMAND = [sys.executable, "-c", f"from {__name__} import trial; print(trial('cuda'))"]
_OPT_IN = f"Set {_backend.KERNEL_VARIABLE}=sm90 to use them."


def try_in_subprocess() -> tuple[bool, str]:
    """Whether they passed, and what to tell the user."""
    # Not from the checkout, whose source folder would hide the installed package.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            _COMMAND, capture_output=True, text=True, timeout=_SECONDS, cwd="/", env=environment
        )
    except subprocess.TimeoutExpired:
        return False, f"The Hopper kernels did not finish in {_SECONDS} s. Do not use them."
    if done.returncode == 0:
        return True, f"The Hopper kernels passed: {done.stdout.strip()}. {_OPT_IN}"
    reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return False, f"The Hopper kernels failed: {reason}. Do not use them."


def trial(device: str, heads: int = 72, timed_shape: tuple[int, ...] = (4, 16, 2048, 128)) -> str:
    """Checks every variant on more tiles than a GPU has multiprocessors, and times one."""
    torch.manual_seed(0)
    for dtype in (torch.float16, torch.bfloat16):
        # Rows shorter than a box, and a box wholly past them, are for the driver to accept.
        for dim in (8, 128, 136):
            q, grad = torch.randn(2, 330, 2 * heads, dim, device=device).to(dtype).transpose(1, 2)
            k, v = torch.randn(2, heads, 600, dim, device=device).to(dtype)
            for mask in (None, torch.rand(330, 600, device=device) < 0.7):
                pair = (
                    partial(f, mask=mask, causal=True) for f in (attention, reference.attention)
                )
                with _backend.cuda_kernel("sm90"):
                    errors = measure_errors(next(pair), next(pair), [q, k, v], grad)
                if not all(error.passed for error in errors):
                    raise SystemExit(f"wrong results for {dtype} at head dim {dim}")

    *inputs, grad = torch.randn(4, *timed_shape, device=device).bfloat16()

    def step(kernel: str) -> None:
        with _backend.cuda_kernel(kernel):
            value_and_gradients(partial(attention, causal=True), inputs, grad)

    steps = [partial(step, kernel) for kernel in ("sm90", "sm80")]
    hopper, usual = time_interleaved(steps, grad.device, seconds=0.25)
    return f"forward plus backward ran at {usual / hopper:.2f}x the usual kernels' speed"
