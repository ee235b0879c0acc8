"""The pattern of chosen heads and rows, without computing the others."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.autograd._dense import dense_pattern
from attnhead_ext.spec import Problem

_WEIGHTS_PER_STEP = 1 << 22  # bounds the temporaries beside a large result
_COPIES_FOR_BACKWARD = 3  # about, in the arithmetic dtype


def chosen_pattern(
    problem: Problem, heads: Sequence[int] | None, rows: Sequence[int] | None = None
) -> Tensor:
    *batch, all_heads, queries, _ = problem.q.shape
    count = queries if rows is None else len(rows)
    shape = (*batch, all_heads if heads is None else len(heads), count, problem.k.shape[-2])
    is_small = torch.compiler.is_compiling() or math.prod(shape) <= _WEIGHTS_PER_STEP
    learned = [x for x in problem.differentiable() if x is not None and x.requires_grad]
    trains = torch.is_grad_enabled() and len(learned) > 0
    if not is_small:
        size = (
            problem.q.element_size() + trains * _COPIES_FOR_BACKWARD * problem.arithmetic.itemsize
        )
        _require_room(
            f"a pattern of shape {list(shape)}", math.prod(shape) * size, problem.q.device
        )
    if heads is not None:
        problem = _with_heads(problem, heads)
    index = torch.arange(queries, device=problem.q.device)
    index = index if rows is None else index.new_tensor(rows)
    if is_small or trains:
        return dense_pattern(problem, index).to(problem.q.dtype)
    result, step = problem.q.new_empty(shape), max(_WEIGHTS_PER_STEP * count // math.prod(shape), 1)
    for first in range(0, count, step):
        result[..., first : first + step, :] = dense_pattern(problem, index[first : first + step])
    return result


def _require_room(what: str, size: int, device: torch.device) -> None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
    if size > free and device.type != "meta":
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, and {device} has {free / 2**30:,.1f} GiB free. "
            "Choose fewer heads or rows, or use head_stats"
        )


def _with_heads(problem: Problem, heads: Sequence[int]) -> Problem:
    """Each chosen head gets a KV head of its own."""
    dim = problem.q.ndim - 3
    group = problem.q.shape[dim] // max(problem.k.shape[dim], 1)
    q = spec.select(problem.q, dim, heads)
    k = spec.select(problem.k, dim, [head // group for head in heads])
    mask = problem.mask
    if mask is not None and not mask.requires_grad:
        mask = spec.without_expansion(mask)

    def own(option: Tensor | None) -> Tensor | None:
        if option is None or not heads:
            return None
        return option if option.shape[dim] == 1 else spec.select(option, dim, heads)

    return problem._replace(
        q=q,
        k=k,
        v=k[..., :0],
        mask=own(mask),
        mask_cells=own(problem.mask_cells),
        sinks=own(problem.sinks),
        slopes=own(problem.slopes),
        windows=own(problem.windows),
        seeds=own(problem.seeds),
    )
