"""A mask as the kernels read it."""

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.spec import Problem

_ALWAYS_READABLE = (torch.bool, torch.float32)


def readable(mask: Tensor, beside: Tensor) -> Tensor:
    """The mask in a dtype that the kernels read beside such inputs."""
    if mask.dtype in _ALWAYS_READABLE or mask.dtype == beside.dtype:
        return mask
    return spec.converted_bias(spec.without_expansion(mask), torch.float32)


def with_readable_mask(problem: Problem) -> Problem:
    if problem.mask is None or (mask := readable(problem.mask, problem.q)) is problem.mask:
        return problem
    return problem._replace(mask=mask)
