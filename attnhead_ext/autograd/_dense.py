"""A problem's pattern, with every option, from the staged kernels and in the arithmetic dtype.

This takes quadratic memory, and has derivatives of every order. The problem is not packed.
"""

import math

import torch
from torch import Tensor

from attnhead_ext import _dropout, spec
from attnhead_ext.autograd._stages import per_head_product, softmax
from attnhead_ext.spec import Problem


def attend_densely(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the pattern that it comes from, both in the inputs' dtype."""
    shown = dense_pattern(problem).to(problem.q.dtype)
    return per_head_product(shown, spec.used_rows(problem, problem.v).to(shown.dtype), 1.0), shown


def dense_pattern(problem: Problem, rows: Tensor | None = None) -> Tensor:
    """[*batch, heads, rows, keys], after dropout. `rows` lists queries; the default is all."""
    return dropped(problem, weights(problem, scores(problem, rows), rows), rows)


def scores(problem: Problem, rows: Tensor | None = None) -> Tensor:
    q = problem.q if rows is None else problem.q.index_select(-2, rows)
    k = spec.used_rows(problem, problem.k)
    return per_head_product(q.to(problem.arithmetic), k.mT, problem.scale)


def weights(problem: Problem, scores: Tensor, rows: Tensor | None = None) -> Tensor:
    """Before dropout. A sink's weight is one more column."""
    logits, visible = spec.to_logits(problem, scores, rows)
    if problem.sinks is None:
        return softmax(logits, visible)
    logits = logits if visible is None else logits.where(visible, -math.inf)
    return softmax(with_sink(logits, problem.sinks))


def with_sink(per_key: Tensor, per_head: Tensor | None) -> Tensor:
    if per_head is None:
        return per_key
    return torch.cat([per_key, per_head[..., None, None].expand(*per_key.shape[:-1], 1)], -1)


def dropped(problem: Problem, per_key: Tensor, rows: Tensor | None = None) -> Tensor:
    """Applies dropout, and leaves out a sink's column."""
    keys = problem.k.shape[-2]
    if problem.sinks is not None:
        per_key = per_key[..., :keys]
    if problem.seeds is None:
        return per_key
    queries = problem.q.shape[-2] if rows is None else rows
    kept = _dropout.kept(problem.seeds, problem.dropout_p, queries, keys)
    return per_key * kept * _dropout.factor(problem.dropout_p)
