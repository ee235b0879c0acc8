"""What one layer did at one depth on the latest batch, step by step of generation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext.capture import TokenSpan
from attnhead_ext.compat import stored
from attnhead_ext.spec import KEY_STATISTICS, HeadStats, stats_by_name, stats_from

# Each step's statistics of keys are as long as the sequence, so those of all but the first and the
# newest steps are merged. Those two kinds are what generation takes back: to use a prompt again, or
# to drop a draft.
_NEWEST_STEPS = 32


@stored
@dataclass(frozen=True)
class Step:
    """One call. Its keys are those from `keys.start` that were in use."""

    queries: TokenSpan
    keys: slice
    stats: HeadStats
    patterns: Tensor | None
    activations: Mapping[str, Tensor]  # by site, each [batch, queries, chosen heads, dim]
    added_keys: int = 0  # how many of the last keys are no tokens


@stored
class Track:
    _has_lost_keys = False  # their statistics count some queries that were taken back
    has_reordered_rows: Tensor | bool = False  # as beam search does between steps
    _last_key: tuple[int, Tensor] | None = None  # its position, and [batch, kv heads * dim]

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._older: dict[str, Tensor] = {}  # by statistic of keys, each [batch, heads, keys]

    def follow_rows(self, k: Tensor, first_key: int, queries: TokenSpan) -> None:
        """A row has moved if it now has the key that another had at the last step's end.

        `k` is self-attention's [batch, kv heads, keys, dim], from the position `first_key` on.
        """
        (position, before), start = self._last_key or (-1, k), queries.start
        if start == 0:
            self.has_reordered_rows = False
        elif first_key <= position < start:
            is_same = (k[:, :, position - first_key].flatten(1)[:, None] == before).all(2)
            has_moved = is_same.any(1) & ~is_same.diagonal()
            self.has_reordered_rows = has_moved.any() | self.has_reordered_rows
        last = queries.positions.stop - 1
        is_held = 0 <= last - first_key < k.shape[2]
        self._last_key = (last, k[:, :, last - first_key].flatten(1).clone()) if is_held else None

    def add(self, step: Step) -> None:
        """It takes the place of any steps at its positions or after them."""
        steps = self._steps
        if steps and len(steps[-1].queries.real) != len(step.queries.real):
            steps.clear()
            self.has_reordered_rows, self._last_key = False, None
        while steps and steps[-1].queries.start >= step.queries.start:
            self._has_lost_keys |= not _of_keys(steps.pop())  # it was merged
        if len(steps) <= 1:
            self._older = {}
            self._has_lost_keys = False
        if steps and steps[-1].queries.positions.stop > step.queries.start:
            self._has_lost_keys = True
        steps.append(step)
        if len(steps) > _NEWEST_STEPS + 1:
            old = steps[-_NEWEST_STEPS - 1]
            for name in _of_keys(old):
                self._older[name] = _merged(name, old, self._older.get(name))
            steps[-_NEWEST_STEPS - 1] = _with_stats(old, dict.fromkeys(KEY_STATISTICS))

    def joined(self, field: str, heads: int | slice) -> Tensor:
        if field in (*KEY_STATISTICS, "argmax"):
            self._require_keys_in_line(field)
        if field in KEY_STATISTICS:
            if self._has_lost_keys:
                raise NotImplementedError(
                    f"{field} counts queries that were taken back when the cache was cut. Leave it "
                    "out of `stats`, or record one run on the finished sequences"
                )
            total = self._older.get(field)
            for step in self._steps:
                total = _merged(field, step, total) if _of_keys(step) else total
            assert total is not None
            return total[:, heads, : self._steps[-1].keys.stop]
        parts: list[Tensor] = [getattr(step.stats, field)[:, heads] for step in self._steps]
        missing, tokens = -1 if field == "argmax" else torch.nan, self._tokens()
        joined = parts[0].new_full((*parts[0].shape[:-1], tokens), missing)
        for step, part in zip(self._steps, parts, strict=True):
            real = step.queries.real if part.ndim == 2 else step.queries.real[:, None]
            joined[..., step.queries.positions] = part.where(real, missing)
        return joined[..., : self._steps[-1].queries.positions.stop]

    def pattern(self, place: int) -> Tensor:
        self._require_keys_in_line("a pattern")
        parts = [step.patterns[:, place] for step in self._steps if step.patterns is not None]
        keys, last = max(step.keys.stop for step in self._steps), self._steps[-1]
        pattern = parts[0].new_zeros(len(parts[0]), self._tokens(), keys)
        for step, part in zip(self._steps, parts, strict=True):
            pattern[:, step.queries.positions] = pad(part, (step.keys.start, keys - step.keys.stop))
        return pattern[:, : last.queries.positions.stop, : last.keys.stop]

    def activation(self, site: str, place: int) -> Tensor:
        parts = [step.activations[site][:, :, place] for step in self._steps]
        joined = parts[0].new_full((len(parts[0]), self._tokens(), parts[0].shape[2]), torch.nan)
        for step, part in zip(self._steps, parts, strict=True):
            joined[:, step.queries.positions] = part
        return joined[:, : self._steps[-1].queries.positions.stop]

    def _require_keys_in_line(self, what: str) -> None:
        if len(self._steps) > 1 and any(step.added_keys for step in self._steps):
            raise NotImplementedError(
                f"this layer has keys that are no tokens, so {what} cannot be joined over the "
                "steps of generation. Record one run on the finished sequences, or leave it out"
            )

    def _tokens(self) -> int:
        return max(int(step.queries.positions.stop) for step in self._steps)


def _of_keys(step: Step) -> dict[str, Tensor]:
    found = {name: getattr(step.stats, name) for name in KEY_STATISTICS}
    return {name: x for name, x in found.items() if x is not None}


def _with_stats(step: Step, changes: Mapping[str, Tensor | None]) -> Step:
    return replace(step, stats=stats_from({**stats_by_name(step.stats), **changes}))


def _merged(name: str, step: Step, total: Tensor | None) -> Tensor:
    keys = max(step.keys.stop, 0 if total is None else total.shape[-1])
    own = pad(getattr(step.stats, name), (step.keys.start, keys - step.keys.stop))
    if total is None:
        return own
    total = pad(total, (0, keys - total.shape[-1]))
    return own.maximum(total) if name == "key_max" else own + total
