"""Attention in which the weights from some queries to some keys are multiplied by a factor.

No pattern is built. The keys fall into classes that have the same factors. Each class gets one
masked attention, and those are merged by their lse. That also has a gradient at a factor of 0.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.spec import Problem

_LARGEST_EXPONENT = 60  # of a class whose factor is 0, so that its share stays 0 and not NaN


class Reweighting(NamedTuple):
    heads: tuple[int, ...]  # the places of those whose factor may not be 1
    factors: Tensor  # [all heads]
    queries: Tensor | None  # bool [batch, queries], or None for all
    keys: Tensor  # bool [batch, keys]

    def of_rows(self, heads: Sequence[int]) -> Tensor:
        """[batch or 1, heads, queries or 1]"""
        factors = spec.select(self.factors, 0, heads)[None, :, None]
        return factors if self.queries is None else factors.where(self.queries[:, None], 1)

    def of_pairs(self, heads: Sequence[int]) -> Tensor:
        """[batch, heads, queries or 1, keys]"""
        return self.of_rows(heads)[..., None].where(self.keys[:, None, None], 1)


def attend(problem: Problem, heads: Sequence[int], changes: Sequence[Reweighting]) -> Tensor:
    """[batch, heads, queries, dim]"""
    problem = problem if len(heads) == problem.q.shape[1] else spec.with_only_heads(problem, heads)
    outs, lses, factors = [], [], []
    for keys, inside in _classes([x.keys for x in changes]):
        assert keys is not None
        out, lse = autograd.attend(
            _masked(problem._replace(sinks=None), keys[:, None, None]), needs_lse=True
        )
        assert lse is not None
        rows = (x.of_rows(heads) for x, is_in in zip(changes, inside, strict=True) if is_in)
        outs.append(out)
        lses.append(lse)
        factors.append(reduce(torch.mul, rows, torch.ones_like(lse)))
    if problem.sinks is not None:  # a class with no value
        lses.append(problem.sinks.view(1, -1, 1).expand_as(lses[0]).to(lses[0]))
        factors.append(torch.ones_like(lses[0]))
    lse, factor = torch.stack(lses), torch.stack(factors).to(lses[0])
    largest = (lse + factor.log()).detach().amax(0).nan_to_num(neginf=0)
    shares = factor * (lse - largest).clamp(max=_LARGEST_EXPONENT).exp()
    total = shares.sum(0)
    shares = shares / total.where(total > 0, 1) * (total > 0)  # a row with no key left gives zeros
    parts = (share[..., None] * out for share, out in zip(shares, outs, strict=False))
    merged: Tensor = reduce(torch.add, parts)
    return merged.to(outs[0].dtype)


def with_dense_bias(
    problem: Problem, heads: Sequence[int], changes: Sequence[Reweighting]
) -> Problem:
    """Of these heads, for their patterns."""
    factors = reduce(torch.mul, (x.of_pairs(heads) for x in changes))
    return _masked(spec.with_only_heads(problem, heads), _bias(factors, problem))


def by_rows(
    problem: Problem, changes: Sequence[Reweighting]
) -> Iterator[tuple[Tensor | None, Problem]]:
    """For statistics: classes of queries, [batch, queries], each with the problem that holds for
    them. Its bias is one of keys alone."""
    heads = range(problem.q.shape[1])
    for rows, inside in _classes([x.queries for x in changes]):
        own = (x._replace(queries=None) for x, is_in in zip(changes, inside, strict=True) if is_in)
        factors = [x.of_pairs(heads) for x in own]
        yield (
            rows,
            _masked(problem, _bias(reduce(torch.mul, factors), problem)) if factors else problem,
        )


def _classes(sets: Sequence[Tensor | None]) -> list[tuple[Tensor | None, tuple[bool, ...]]]:
    """Tokens that are in the same sets, with whether they are in each. None stands for all."""
    classes: list[tuple[Tensor | None, tuple[bool, ...]]] = [(None, ())]
    for chosen in sets:
        sides: list[tuple[Tensor | None, bool]]
        sides = [(None, True)] if chosen is None else [(chosen, True), (~chosen, False)]
        split = [
            (spec.both_masks(x, side), (*inside, is_in))
            for x, inside in classes
            for side, is_in in sides
        ]
        classes = [(x, inside) for x, inside in split if x is None or x.any()]
    return classes


def _bias(factors: Tensor, problem: Problem) -> Tensor:
    return factors.where(factors > 0, 1).log().where(factors > 0, -torch.inf).to(problem.arithmetic)


def _masked(problem: Problem, mask: Tensor) -> Problem:
    both = spec.both_masks(problem.dense_mask(), mask)
    return problem._replace(mask=both, mask_cells=None, mask_bits=None)
