"""The statistics of one call, by the positions of its tokens."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attnhead_ext.autograd import statistics
from attnhead_ext.hooks import Call, Queries, sites
from attnhead_ext.spec import (
    KEY_STATISTICS,
    HeadStats,
    arithmetic_dtype,
    map_stats,
    stats_by_name,
    stats_from,
)


def measure(
    call: Call, queries: Queries, wanted: Sequence[str], targets: Tensor | None = None
) -> HeadStats:
    """Each [batch, heads, tokens]. `targets`, [batch, queries], and argmax hold positions."""
    problem, batch = call.problem(), len(call.q)
    origin: Tensor | int = call.first_key
    if problem.query_spans is not None and problem.key_spans is not None:
        token = torch.arange(queries.real.numel(), device=call.q.device).view_as(queries.real)
        sequence = torch.searchsorted(problem.query_spans[:, 1].long(), token, right=True)
        first_keys = problem.key_spans[sequence.clamp(max=len(problem.key_spans) - 1), 0]
        origin = (first_keys % call.k.shape[-2])[:, None]

    def per_head(x: Tensor) -> Tensor:
        return (x if problem.q.ndim == 4 else x.flatten()).expand(problem.q.shape[:-1])

    keys = None if targets is None else per_head(targets[:, None] - origin)
    counts_keys = any(name in wanted for name in KEY_STATISTICS)
    counted = per_head(queries.real[:, None]) if counts_keys else None
    found = statistics(problem, wanted, keys, counted)
    if isinstance(call, sites.EditedCall) and call.patterns:
        found = _with_replaced_patterns(found, call.patterns, keys, queries.real)
    if problem.q.ndim == 3:
        found = map_stats(lambda x: x.unflatten(1, (batch, -1)).transpose(0, 1), found)
    if found.argmax is None:
        return found
    return found._replace(argmax=torch.where(found.argmax < 0, -1, found.argmax + origin))


def _with_replaced_patterns(
    found: HeadStats, patterns: Mapping[int, Tensor], targets: Tensor | None, real: Tensor
) -> HeadStats:
    """The kernel has measured the scores, which only `max_logit` is still of."""
    by_name = {name: x.clone() for name, x in stats_by_name(found).items() if x is not None}
    for head, pattern in patterns.items():
        weights = pattern.detach().to(arithmetic_dtype(pattern.dtype))
        of_real, (largest, place) = weights.where(real[..., None], 0), weights.max(-1)
        own = {
            "entropy": torch.special.entr(weights).sum(-1),
            "argmax": place.where(largest > 0, -1),
            "key_mass": of_real.sum(1),
            "key_max": of_real.amax(1),
        }
        if targets is not None:
            is_target = targets[:, head, :, None] == torch.arange(
                weights.shape[2], device=weights.device
            )
            own["target_mass"] = weights.where(is_target, 0).sum(-1)
        for name in own.keys() & by_name.keys():
            by_name[name][:, head] = own[name]
    return stats_from(by_name)
