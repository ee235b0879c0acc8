"""The statistics of one call, by the positions of its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnhead_ext.autograd import statistics
from attnhead_ext.capture import AttentionCall, TokenLayout
from attnhead_ext.spec import (
    KEY_STATISTICS,
    HeadStats,
    Problem,
    arithmetic_dtype,
    map_stats,
    stats_by_name,
    stats_from,
)


def measure(call: AttentionCall, wanted: Sequence[str], targets: Tensor | None = None) -> HeadStats:
    """Each [batch, heads, tokens]. `targets`, [batch, queries], and argmax hold positions."""
    found = None
    for rows, problem in call.activations.problems_by_rows():
        own = _of_problem(problem, call.layout, wanted, targets, rows)
        found = own if found is None or rows is None else _with_rows(found, own, rows)
    assert found is not None
    return _with_replaced_patterns(found, call, targets) if call.activations.patterns else found


def _with_rows(found: HeadStats, own: HeadStats, rows: Tensor) -> HeadStats:
    """`own` holds for these queries, and its keys' statistics count only them."""
    by_name = stats_by_name(found)
    for name, new in stats_by_name(own).items():
        if new is not None and (old := by_name[name]) is not None:
            if name in KEY_STATISTICS:
                by_name[name] = old.maximum(new) if name == "key_max" else old + new
            else:
                by_name[name] = new.where(rows[:, None], old)
    return stats_from(by_name)


def _of_problem(
    problem: Problem,
    layout: TokenLayout,
    wanted: Sequence[str],
    targets: Tensor | None,
    rows: Tensor | None,
) -> HeadStats:
    queries = layout.queries()
    origin: Tensor | int = layout.first_key
    if problem.query_spans is not None and problem.key_spans is not None:
        token = torch.arange(queries.real.numel(), device=problem.q.device).view(layout.batch, -1)
        sequence = torch.searchsorted(problem.query_spans[:, 1].long(), token, right=True)
        first_keys = problem.key_spans[sequence.clamp(max=len(problem.key_spans) - 1), 0]
        origin = (first_keys % layout.key_count)[:, None]

    def per_head(x: Tensor) -> Tensor:
        return (x if problem.q.ndim == 4 else x.flatten()).expand(problem.q.shape[:-1])

    keys = None if targets is None else per_head(targets[:, None] - origin)
    counts_keys = any(name in wanted for name in KEY_STATISTICS)
    real = queries.real if rows is None else queries.real & rows
    counted = per_head(real[:, None]) if counts_keys else None
    found = statistics(problem, wanted, keys, counted)
    if problem.q.ndim == 3:
        found = map_stats(lambda x: x.unflatten(1, (layout.batch, -1)).transpose(0, 1), found)
    if found.argmax is not None:
        found = found._replace(argmax=torch.where(found.argmax < 0, -1, found.argmax + origin))
    return found


def _with_replaced_patterns(
    found: HeadStats, call: AttentionCall, targets: Tensor | None
) -> HeadStats:
    """The kernel has measured the scores, which only `max_logit` is still of."""
    by_name = {name: x.clone() for name, x in stats_by_name(found).items() if x is not None}
    real, first_key = call.layout.queries().real, call.layout.first_key
    for head, pattern in call.activations.patterns.items():
        weights = pattern.detach().to(arithmetic_dtype(pattern.dtype))
        of_real, (largest, place) = weights.where(real[..., None], 0), weights.max(-1)
        own = {
            "entropy": torch.special.entr(weights).sum(-1),
            "argmax": (place + first_key).where(largest > 0, -1),
            "key_mass": of_real.sum(1),
            "key_max": of_real.amax(1),
        }
        if targets is not None:
            positions = torch.arange(weights.shape[2], device=weights.device) + first_key
            own["target_mass"] = weights.where(targets[..., None] == positions, 0).sum(-1)
        for name in own.keys() & by_name.keys():
            by_name[name][:, head] = own[name]
    return stats_from(by_name)
