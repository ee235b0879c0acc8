"""What a call of one of our functions or modules states about its tokens."""

from functools import cached_property

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.autograd import is_free_to_read
from attnhead_ext.capture import _padding
from attnhead_ext.capture._padding import RealTokens, shown
from attnhead_ext.functional import AboutKeys
from attnhead_ext.spec import Problem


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


class FunctionArguments:
    """With fewer than 4 dimensions, q is a batch for one head. Batch dimensions become one."""

    first_key, states_positions = 0, False

    def __init__(self, problem: Problem, keys: AboutKeys) -> None:
        self._given, self._keys, self.device = problem, keys, problem.q.device
        self._is_packed, self.added_keys = problem.query_spans is not None, keys.added

    @property
    def heads(self) -> int:
        q = self._given.q
        return q.shape[-3] if q.ndim > 3 or self._is_packed else 1

    @property
    def sizes(self) -> tuple[int, int, int]:
        q = self._given.q
        batch = 1 if self._is_packed else q.shape[: max(q.ndim - 3, 1)].numel()
        return batch, q.shape[-2], self._given.keys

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
        return self._given.keys

    def real_queries(self, first: int | Tensor) -> RealTokens:
        problem, (batch, count, _) = self._problem, self.sizes
        tokens = torch.arange(count, device=self.device)[None]
        if (spans := problem.query_spans) is not None:
            return RealTokens((tokens >= spans[:1, :1]) & (tokens < spans[-1:, 1:]))
        if (padding := self._keys.padding) is not None:
            stated = ~padding if padding.dtype == torch.bool else _padding.shown_in_full(padding)
            found = RealTokens(_padding.own_columns(stated.view(batch, -1), first, count))
        elif problem.mask is not None:
            found = _padding.read_dense(problem.mask, first, count)
        elif problem.mask_cells is not None and problem.mask_bits is not None:
            found = _padding.read_sparse(problem.mask_cells, problem.mask_bits, first, count)
        else:
            found = RealTokens(tokens >= 0)
        if problem.kv_lengths is None:
            return found
        return found._replace(real=found.real & (tokens + first < problem.kv_lengths[:, None]))

    def sequence_starts(self) -> Tensor | None:
        return None if self._given.query_spans is None else self._given.query_spans[:, 0]

    def first_query(self) -> int | Tensor:
        if self._is_packed:
            return 0
        problem, (_, count, keys) = self._problem, self.sizes
        keys -= self._keys.added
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
    @torch.enable_grad()  # whoever asks first may have switched them off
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
