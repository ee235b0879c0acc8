"""Where one call's queries lie in their sequences, which are padding, and their statistics."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.autograd import is_free_to_read, statistics
from attnhead_ext.hf import Layer
from attnhead_ext.spec import HeadStats

if TYPE_CHECKING:
    from attnhead_ext.hf import Call

_HIDING_BIAS = -1000  # a float mask below this is meant to hide


class Queries(NamedTuple):
    first: int | Tensor  # the first one's position; a static cache on a GPU keeps it there
    real: Tensor  # bool [batch, queries]; False for padding

    @property
    def start(self) -> int:
        """`first` as a number, for which the host may have to wait."""
        return int(self.first)

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + self.real.shape[1])


class QueryFinder:
    """A query is padding if the mask hides it from itself."""

    def __init__(self) -> None:
        self._latest: Queries | None = None

    def __call__(self, layer: Layer, call: "Call") -> Queries:
        (batch, _, count, _), keys, visible = call.q.shape, call.k.shape[-2], call.visible
        first: int | Tensor = keys - count
        if (used := visible.kv_lengths) is not None:
            first = (int(used) if is_free_to_read(used) else used.reshape(())) - count
        real = call.q.new_ones(batch, count, dtype=torch.bool)
        if layer.is_cross_attention or keys < count:  # the self-attention before had these queries
            known = self._latest is not None and self._latest.real.shape == real.shape
            return self._latest if self._latest is not None and known else Queries(0, real)
        if visible.mask is not None:
            mask = visible.mask.expand(batch, -1, count, keys)
            own_keys = torch.arange(count, device=mask.device)[:, None] + first
            own = mask.gather(-1, own_keys.expand(*mask.shape[:-1], 1))[..., 0]
            real = (own if own.dtype == torch.bool else own > _HIDING_BIAS).any(1)
        self._latest = Queries(visible.first_key + first, real)
        return self._latest


def measure(
    call: "Call", queries: Queries, wanted: Sequence[str], targets: Tensor | None = None
) -> HeadStats:
    """Each [batch, heads, tokens]. `targets`, [batch, queries], and argmax hold positions."""
    problem, batch = call.problem(), len(call.q)
    origin: Tensor | int = call.visible.first_key
    if problem.query_spans is not None and problem.key_spans is not None:
        token = torch.arange(queries.real.numel(), device=call.q.device).view_as(queries.real)
        sequence = torch.searchsorted(problem.query_spans[:, 1].long(), token, right=True)
        first_keys = problem.key_spans[sequence.clamp(max=len(problem.key_spans) - 1), 0]
        origin = (first_keys % call.k.shape[-2])[:, None]

    def per_head(x: Tensor) -> Tensor:
        return (x if problem.q.ndim == 4 else x.flatten()).expand(problem.q.shape[:-1])

    keys = None if targets is None else per_head(targets[:, None] - origin)
    found = statistics(problem, wanted, keys, per_head(queries.real[:, None]))
    if problem.q.ndim == 3:
        rows = (x if x is None else x.unflatten(1, (batch, -1)).transpose(0, 1) for x in found)
        found = HeadStats(*rows)
    if found.argmax is None:
        return found
    return found._replace(argmax=torch.where(found.argmax < 0, -1, found.argmax + origin))
