"""The pattern of chosen heads and rows, without computing the others."""

import math
import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.ops import _arguments, _dense, _masks, _options
from attnhead_ext.ops._indexing import is_free_to_read, select
from attnhead_ext.ops._library import is_ordinary, needs_gradient
from attnhead_ext.ops._problem import Problem

_WEIGHTS_PER_STEP = 1 << 22  # bounds the temporaries beside a large result
_COPIES_FOR_BACKWARD = 3  # about, in the arithmetic dtype


def attention_pattern(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None = None,
    *,
    heads: Sequence[int] | None = None,
    rows: slice | Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """The weights of `attention(q, k, v, mask, **options)`: [..., heads, rows, keys].

    `heads` and `rows` choose heads and queries, in the order given. It is differentiable.
    """
    problem = _options.problem_without_values(q, k, mask, **options)
    if is_free_to_read(q) and is_ordinary(problem):
        _options.require_valid_values(problem)
    if heads is not None:
        return chosen_pattern(problem, _indices("heads", heads, problem.q.shape[-3]), rows)
    return _arguments.shaped_like_inputs(chosen_pattern(problem, None, rows), q, k)


def chosen_pattern(
    problem: Problem, heads: Sequence[int] | None, rows: slice | Sequence[int] | None = None
) -> Tensor:
    *batch, all_heads, queries, _ = problem.q.shape
    chosen = None if rows is None else _indices("rows", rows, queries)
    count = queries if chosen is None else len(chosen)
    shape = (*batch, all_heads if heads is None else len(heads), count, problem.k.shape[-2])
    is_small = torch.compiler.is_compiling() or math.prod(shape) <= _WEIGHTS_PER_STEP
    trains = not is_small and needs_gradient(problem[:5])
    if not is_small:
        size = (
            problem.q.element_size() + trains * _COPIES_FOR_BACKWARD * problem.arithmetic.itemsize
        )
        require_room(f"a pattern of shape {list(shape)}", math.prod(shape) * size, problem.q.device)
    if heads is not None:
        problem = _with_heads(problem, heads)
    index = torch.arange(queries, device=problem.q.device)
    index = index if chosen is None else index.new_tensor(chosen)
    if is_small or trains:
        return _dense.pattern(problem, index).to(problem.q.dtype)
    result, step = problem.q.new_empty(shape), max(_WEIGHTS_PER_STEP * count // math.prod(shape), 1)
    for first in range(0, count, step):
        result[..., first : first + step, :] = _dense.pattern(problem, index[first : first + step])
    return result


def require_room(what: str, size: int, device: torch.device) -> None:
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


def _indices(name: str, chosen: Any, count: int) -> Sequence[int]:
    """Negative ones count from the end."""
    if isinstance(chosen, slice):
        return range(count)[chosen]
    listed = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    if not isinstance(listed, Sequence) or any(
        isinstance(x, bool) or not hasattr(x, "__index__") for x in listed
    ):
        raise TypeError(f"{name} is {chosen!r:.40}, and must be a slice or a list of integers")
    for index in listed:
        if not -count <= index < count:
            raise ValueError(f"{name} has {index}, but there are only {count}")
    return [operator.index(index) % count for index in listed]


def _with_heads(problem: Problem, heads: Sequence[int]) -> Problem:
    dim = problem.q.ndim - 3
    group = problem.q.shape[dim] // max(problem.k.shape[dim], 1)

    def own(x: Tensor | None) -> Any:
        return x if x is None or x.shape[dim] == 1 else select(x, dim, heads)

    mask = problem.mask
    if mask is not None and not mask.requires_grad:
        mask = _masks.without_expansion(mask)
    options = {
        name: own(getattr(problem, name)) for name in ("sinks", "slopes", "windows", "seeds")
    }
    if not heads:
        mask, options = None, dict.fromkeys(options)
    q, k = select(problem.q, dim, heads), select(problem.k, dim, [x // group for x in heads])
    return problem._replace(q=q, k=k, v=k[..., :0], mask=own(mask), **options)
