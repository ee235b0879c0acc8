"""Which activation checkpoints the running code is inside. Torch tells only through its stack."""

import inspect
from typing import NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from attnhead_ext.compat import torch_internals


class Checkpoints(NamedTuple):
    """Each is an object of torch's that lasts from a checkpoint's forward pass to its backward."""

    in_forward: list[object]
    recomputing: object | None  # those in forward are inside this one
    backward_pass: int


def enclosing_checkpoints() -> Checkpoints | None:
    """Any autograd Function counts as a reentrant checkpoint: other libraries have their own."""
    backward_pass = torch_internals.backward_pass()
    # A Function's forward runs with forward-mode autograd off.
    in_function = not (torch_internals.autograd_modes()[1] or torch.is_inference_mode_enabled())
    if backward_pass == -1 and not in_function and not torch_internals.has_saved_tensor_hooks():
        return None
    packing = torch_internals.packing_checkpoint()
    in_forward, recomputing = [] if packing is None else [packing], None
    frame = inspect.currentframe()
    while frame is not None and recomputing is None:
        name, first = frame.f_code.co_name, frame.f_code.co_varnames[:1]
        if name in ("forward", "backward") and first and first != ("self",):
            found, is_forward = frame.f_locals.get(first[0]), name == "forward"
            found = found if isinstance(found, FunctionCtx) else None
        else:
            found, is_forward = torch_internals.checkpoint_of(frame)
        if not is_forward:
            recomputing = found
        elif found is not None and found is not packing:
            in_forward.append(found)
        frame = frame.f_back
    return Checkpoints(in_forward, recomputing, backward_pass)
