"""One attention call, as hooks see it."""

from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.autograd import is_free_to_read
from attnhead_ext.spec import Problem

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


class Call(Protocol):
    @property
    def q(self) -> Tensor:
        """[batch, heads, queries, dim]"""

    @property
    def k(self) -> Tensor:
        """[batch, kv heads, keys, dim]"""

    @property
    def first_key(self) -> int:
        """Its position in the sequence, which a sliding cache moves on."""

    def problem(self, may_pack: bool = True) -> Problem:
        """With one batch dimension. A packed one has none: the batch's rows are end to end."""

    def used_keys(self) -> int:
        """Fewer than k has, in a static cache. The host may have to wait for this."""

    def queries(self) -> Queries:
        """Where the queries lie among the keys, given that this is self-attention."""

    def sequence_starts(self) -> Tensor | None:
        """Of packed sequences, as indices of the batch's rows end to end."""


def sees_itself(call: Call, mask: Tensor | None, first: int | Tensor) -> Tensor:
    """[batch, queries]. The first query's own key has the index `first`."""
    (batch, _, count, _), keys = call.q.shape, call.k.shape[-2]
    if mask is None:
        return call.q.new_ones(batch, count, dtype=torch.bool)
    mask = mask.expand(batch, -1, count, keys)
    own_keys = torch.arange(count, device=mask.device)[:, None] + first
    return shown(mask.gather(-1, own_keys.expand(*mask.shape[:-1], 1))[..., 0]).any(1)


def shown(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _HIDING_BIAS


def hides_later_keys(problem: Problem) -> bool:
    """Whether it is causal, by an option or by its mask, which this reads."""
    queries, keys, mask = problem.q.shape[-2], problem.k.shape[-2], problem.dense_mask()
    if problem.causal or problem.right == 0:
        return True
    if mask is None or mask.is_meta or not 1 < mask.shape[-2] <= keys:
        return False
    mask = shown(spec.without_expansion(mask))
    grows = (mask & ~mask[..., :1, :]).any()  # padding alone may hide every later key too
    return bool(grows and not mask.triu(1 + keys - queries).any())


def _require_one_position(of_each_sequence: Tensor) -> None:
    if len(of_each_sequence) > 1 and (of_each_sequence != of_each_sequence[0]).any():
        raise NotImplementedError(
            "this cache puts each sequence's queries at positions of its own, which only zero "
            "ablation can follow"
        )


class FunctionCall:
    """A Call of one of our functions or modules. The work is left until a hook asks.

    With fewer than 4 dimensions, q is a batch for one head. Batch dimensions become one.
    """

    first_key = 0

    def __init__(self, problem: Problem, added_keys: int) -> None:
        self._given, self._added_keys = problem, added_keys
        self._is_packed = problem.query_spans is not None

    @property
    def q(self) -> Tensor:
        q = self._given.q
        return q if q.ndim == 4 else spec.with_dimensions(self._problem.q, 4)

    @property
    def k(self) -> Tensor:
        given = self._given
        if given.page_table is not None:
            return spec.read_pages(given.k, given.k_scales, given.page_table, given.q.dtype)
        return spec.with_dimensions(self._problem.k, 4)

    def by_token(self, per_head: Tensor) -> Tensor:
        """The call's output as [batch, queries, heads, dim]."""
        if per_head.ndim == 3:
            per_head = per_head.unsqueeze(0 if self._is_packed else 1)
        return per_head.flatten(0, -4).transpose(1, 2)

    def problem(self, may_pack: bool = True) -> Problem:
        if self._is_packed and not may_pack:
            raise NotImplementedError("the patterns of attention_packed cannot be recorded")
        return self._problem

    def used_keys(self) -> int:
        return self.k.shape[-2]

    def queries(self) -> Queries:
        problem, count = self._problem, self.q.shape[-2]
        tokens = torch.arange(count, device=self.q.device)
        if (spans := problem.query_spans) is not None:
            return Queries(0, ((tokens >= spans[:1, :1]) & (tokens < spans[-1:, 1:])).view(1, -1))
        first = self._first_query()
        real = sees_itself(self, problem.mask, first)
        if problem.mask_cells is not None and problem.mask_bits is not None:
            shows = spec.shown_at(problem.mask_cells, problem.mask_bits, tokens, tokens + first)
            real = real & shows.any(1)
        real = real | ~real.any()  # some models hide every token from itself
        if problem.kv_lengths is not None:
            real = real & (tokens + first < problem.kv_lengths[:, None])
        return Queries(first, real)

    def sequence_starts(self) -> Tensor | None:
        return None if self._given.query_spans is None else self._given.query_spans[:, 0]

    def _first_query(self) -> int | Tensor:
        problem, count = self._problem, self.q.shape[-2]
        keys = self.k.shape[-2] - self._added_keys
        if keys <= count or (problem.causal and problem.from_start):
            return 0
        if (used := problem.kv_lengths) is not None:
            _require_one_position(used)
        elif (mask := problem.dense_mask()) is not None:
            seen = shown(mask[..., :keys])  # a static cache ends with the last query's last key
            numbers = torch.arange(1, keys + 1, device=seen.device)
            firsts, lasts = ((seen[:, :, at].any(1) * numbers).amax(1) for at in (0, -1))
            if len(firsts) > 1 and (count == 1 or hides_later_keys(problem)):
                _require_one_position(firsts[firsts > 0])  # padding on the left sees none
            used = lasts.amax(0, keepdim=True)
        else:
            return keys - count
        first = (used[0] - count).clamp(min=0)
        return int(first) if is_free_to_read(first) else first

    @cached_property
    def _problem(self) -> Problem:
        problem = self._given
        problem = problem if problem.page_table is None else spec.without_pages(problem)
        problem = problem.with_starts_as_mask()
        if self._is_packed or problem.q.ndim == 4:
            return problem
        if problem.q.ndim == 3:
            group = len(problem.q) // max(len(problem.k), 1)
            k, v = (x.repeat_interleave(group, 0) if group > 1 else x for x in problem[1:3])
            tensors = problem._replace(k=k, v=v).tensors()
            pairs = zip(tensors, problem.heads_dims(), strict=True)
            return problem.with_tensors(
                [x if x is None else x.unsqueeze(0 if dim is None else 1) for x, dim in pairs]
            )
        batch = problem.q.shape[:-3]
        return problem.with_tensors(
            [
                x
                if x is None
                else x.expand(batch + x.shape[len(batch) :]).flatten(0, len(batch) - 1)
                for x in problem.tensors()
            ]
        )
