"""A mask as the kernels read it."""

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.kernels._backend import Backend
from attnhead_ext.kernels._build import extension
from attnhead_ext.spec import Problem

_ALWAYS_READABLE = (torch.bool, torch.float32)
_CHANGES = 2  # a summary's bit; that for showing is 1


def readable(mask: Tensor, beside: Tensor) -> Tensor:
    """The mask in a dtype that the kernels read beside such inputs."""
    if mask.dtype in _ALWAYS_READABLE or mask.dtype == beside.dtype:
        return mask
    return spec.converted_bias(spec.without_expansion(mask), torch.float32)


def with_readable_mask(problem: Problem) -> Problem:
    if problem.mask is None or (mask := readable(problem.mask, problem.q)) is problem.mask:
        return problem
    return problem._replace(mask=mask)


def summary(backend: Backend, problem: Problem) -> Tensor | None:
    """See csrc/common/mask_summary.h. On the CPU, the binding makes that of a dense mask."""
    if problem.mask_cells is not None:
        entries = spec.without_expansion(problem.mask_cells)
        return (entries != spec.HIDDEN).byte().add_(entries != spec.SHOWN, alpha=_CHANGES)
    if problem.mask is None or backend.cuda is None:
        return None
    mask = spec.without_expansion(problem.mask)
    sizes = zip(mask.shape[-2:], extension.mask_cell, strict=True)
    cells = [-(-size // cell) for size, cell in sizes]
    result = mask.new_empty((*mask.shape[:-2], *cells), dtype=torch.uint8)
    backend.cuda.summarize_mask(mask, result)
    return result
