"""The statistics of one call, by the positions of its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnhead_ext.autograd import statistics
from attnhead_ext.hooks import Call, Queries
from attnhead_ext.spec import KEY_STATISTICS, HeadStats, map_stats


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
    if problem.q.ndim == 3:
        found = map_stats(lambda x: x.unflatten(1, (batch, -1)).transpose(0, 1), found)
    if found.argmax is None:
        return found
    return found._replace(argmax=torch.where(found.argmax < 0, -1, found.argmax + origin))
