"""Which tokens a `positions` argument means."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext.analysis._runs import Caller, Visit
from attnhead_ext.hf import is_prefilling_in_chunks
from attnhead_ext.hooks import Queries, sites

Positions = Sequence[int] | slice | Tensor


def tokens_at(visit: Visit, site: str) -> Queries:
    """The queries, or in the same form the keys."""
    if site in sites.KEY_SITES:
        return Queries(visit.call.first_key, sites.real_keys(visit.call))
    return visit.queries()


class _Seen(NamedTuple):
    real: Tensor  # bool [batch, tokens], from the first token on
    prompt: int  # how many of them came in the first call


class Chooser:
    """It keeps the tokens of earlier steps of generation. Indices are those of the prompt."""

    def __init__(self, positions: Positions | None) -> None:
        self._positions = None if positions is None else _checked(positions)
        self._seen: dict[tuple[Caller, int, int], _Seen] = {}  # by layer and depth too

    def chosen(self, visit: Visit, site: str) -> Tensor | None:
        """bool [batch, the site's tokens], or None for all."""
        if self._positions is None:
            return None
        if visit.call.sequence_starts() is not None and not isinstance(self._positions, Tensor):
            raise NotImplementedError("packed examples take positions only as a boolean tensor")
        first, real = own = tokens_at(visit, site)
        if site in sites.KEY_SITES and not visit.is_self_attention():
            return _chosen(self._positions, _Seen(real, real.shape[1]))
        chosen = _chosen(self._positions, self._with_queries_of(visit))[:, int(first) :]
        return pad(chosen, (0, own.real.shape[1] - chosen.shape[1]))  # a static cache has more keys

    def _with_queries_of(self, visit: Visit) -> _Seen:
        queries, place = visit.queries(), (visit.run.caller, visit.number, visit.depth)
        start, seen = queries.start, self._seen.get(place)
        goes_on = seen is not None and seen.prompt <= start <= seen.real.shape[1]
        if is_prefilling_in_chunks() or not (start == 0 or goes_on):
            raise NotImplementedError(
                "positions count from an example's first token, so the block must see its whole "
                "prompt in one call, with no cache from before"
            )
        if seen is None or start == 0:
            seen = _Seen(queries.real, queries.real.shape[1])
        else:
            seen = seen._replace(real=torch.cat([seen.real[:, :start], queries.real], 1))
        self._seen[place] = seen
        return seen


def _checked(positions: Any) -> Positions:
    if isinstance(positions, Tensor) and positions.dtype == torch.bool and positions.ndim == 2:
        return positions
    if isinstance(positions, slice):
        start, stop = (x if x is None else _index(x) for x in (positions.start, positions.stop))
        if (step := 1 if positions.step is None else _index(positions.step)) < 1:
            raise ValueError(f"positions has a step of {step}, and must count upwards")
        return slice(start, stop, step)
    listed = positions.tolist() if hasattr(positions, "tolist") else positions
    return [_index(x) for x in (listed if isinstance(listed, Iterable) else [listed])]


def _index(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(
            f"positions has a {type(value).__name__}, and must be a list or a slice of integers, "
            "or a boolean [batch, tokens] tensor"
        )
    return operator.index(value)


def _chosen(positions: Positions, seen: _Seen) -> Tensor:
    real, prompt = seen
    if isinstance(positions, Tensor):
        rows, tokens = positions.shape
        if tokens != prompt or rows == 0 or len(real) % rows != 0:
            raise ValueError(
                f"positions has shape {[rows, tokens]}, but the input has {len(real)} sequences "
                f"of {prompt} tokens"
            )
        chosen = positions.to(real.device).repeat_interleave(len(real) // rows, 0)  # for beams
        return pad(chosen, (0, real.shape[1] - prompt))
    index, lengths = real.cumsum(1) - 1, real[:, :prompt].sum(1, keepdim=True)
    if isinstance(positions, slice):
        start, stop = (
            x if x is None or x >= 0 else (lengths + x).clamp(min=0)
            for x in (positions.start or 0, positions.stop)
        )
        chosen = (real & (index >= start)).logical_and((index - start) % positions.step == 0)
        chosen = chosen if stop is None else chosen & (index < stop)
        if not chosen.any():
            raise ValueError(f"positions is {positions}, which has none of the input's tokens")
        return chosen
    fewest = int(lengths.min())
    if outside := [x for x in positions if not -fewest <= x < fewest]:
        raise ValueError(f"positions has {outside[0]}, but an example has only {fewest} tokens")
    listed = index.new_tensor(positions)
    return real & (torch.isin(index, listed) | (torch.isin(index - lengths, listed[listed < 0])))
