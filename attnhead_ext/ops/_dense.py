"""A problem's pattern, with every option, from the staged kernels and in the arithmetic dtype.

This takes quadratic memory, and has derivatives of every order. The problem is not packed.
"""

import math

import torch
from torch import Tensor

from attnhead_ext import _dropout
from attnhead_ext.ops import _masks
from attnhead_ext.ops._problem import Problem
from attnhead_ext.ops._stages import masked_softmax, per_head_product


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the pattern that it comes from, both in the inputs' dtype."""
    shown = pattern(problem).to(problem.q.dtype)
    return per_head_product(shown, in_use(problem, problem.v).to(shown.dtype), 1.0), shown


def pattern(problem: Problem, rows: Tensor | None = None) -> Tensor:
    """[*batch, heads, rows, keys], after dropout. `rows` lists queries; the default is all."""
    return dropped(problem, weights(problem, scores(problem, rows), rows), rows)


def scores(problem: Problem, rows: Tensor | None = None) -> Tensor:
    q = _of_rows(problem.q, rows).to(problem.arithmetic)
    return per_head_product(q, in_use(problem, problem.k).mT, problem.scale)


def weights(problem: Problem, scores: Tensor, rows: Tensor | None = None) -> Tensor:
    """Before dropout. A sink's weight is one more column."""
    queries, keys = problem.q.shape[-2], problem.k.shape[-2]
    key = torch.arange(keys, device=scores.device)
    query = (torch.arange(queries, device=scores.device) if rows is None else rows)[:, None]
    position = query if problem.from_start else query + (_lengths(problem) - queries)
    logits, visible = scores, _visible(problem, key, position)
    if problem.softcap:
        logits = problem.softcap * (logits / problem.softcap).tanh()
    if problem.slopes is not None:
        logits = logits - problem.slopes[..., None, None] * (key - position).abs()
    if problem.mask is not None:
        mask = problem.mask if problem.mask.shape[-2] == 1 else _of_rows(problem.mask, rows)
        if mask.is_floating_point():
            logits = logits + _masks.converted(mask, logits.dtype)
        else:
            visible = mask if visible is None else visible & mask
    if problem.sinks is None:
        return masked_softmax(logits, visible)
    logits = logits if visible is None else logits.where(visible, -math.inf)
    return masked_softmax(with_sink(logits, problem.sinks))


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


def in_use(problem: Problem, per_key: Tensor) -> Tensor:
    """K or V in the arithmetic dtype, with zeros for whatever lies past `kv_lengths`."""
    if problem.kv_lengths is not None:
        key = torch.arange(per_key.shape[-2], device=per_key.device)
        per_key = per_key.where(key[:, None] < _lengths(problem), 0)
    return per_key.to(problem.arithmetic)


def _visible(problem: Problem, key: Tensor, position: Tensor) -> Tensor | None:
    """What csrc/common/visible.h lets a query see, or None for everything."""
    visible = None
    if problem.windows is not None or max(problem.left, problem.right) >= 0:
        left: Tensor | int = problem.left
        right: Tensor | int = problem.right
        if problem.windows is not None:
            left, right = problem.windows[..., None, None].long().unbind(-3)
        inside = ((position - key <= left) | (left < 0)) & ((key - position <= right) | (right < 0))
        visible = inside | (key < problem.keep_first)
    if problem.causal or problem.kv_lengths is not None:
        in_reach = key <= position if problem.causal else key < _lengths(problem)
        visible = in_reach if visible is None else visible & in_reach
    return visible


def _lengths(problem: Problem) -> Tensor | int:
    keys, lengths = problem.k.shape[-2], problem.kv_lengths
    return keys if lengths is None else lengths[..., None, None, None].clamp(0, keys)


def _of_rows(per_query: Tensor, rows: Tensor | None) -> Tensor:
    return per_query if rows is None else per_query.index_select(-2, rows)
