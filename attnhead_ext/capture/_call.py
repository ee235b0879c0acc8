"""One attention call of any model, and the sites in it where heads can be read and changed.

A site's values are [batch, tokens, heads, dim]. The tokens are keys for "k" and "v", and otherwise
queries. A pattern's dim is its keys.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.capture import _reweighting
from attnhead_ext.capture._layout import CallArguments, TokenLayout, TokenSpan
from attnhead_ext.capture._reweighting import Reweighting
from attnhead_ext.capture._runs import Run
from attnhead_ext.spec import Problem

# Hooks run by stage, so that attending again never undoes another hook's change.
STAGE_OF = {"q": 0, "k": 0, "v": 0, "pattern": 1, "out": 2}
LAST_STAGE = 3
INPUT_SITES, KEY_SITES = ("q", "k", "v"), ("k", "v")


class Activations(NamedTuple):
    """What the heads have at each site. A change makes new ones, and leaves any cache alone."""

    arguments: CallArguments
    out: Tensor
    inputs: Mapping[str, Tensor]  # those that were replaced, by site
    patterns: Mapping[int, Tensor]  # the same by head, each [batch, queries, keys]
    reweightings: tuple[Reweighting, ...] = ()

    @property
    def has_other_weights(self) -> bool:
        """Than those of the call's own arguments."""
        return bool(self.inputs or self.patterns or self.reweightings)

    def problem(self, may_pack: bool = True) -> Problem:
        """It has neither the replaced patterns nor the reweightings."""
        problem = self.arguments.problem(may_pack)
        if not self.inputs:
            return problem
        q, k, v = (
            _as_input(self.inputs[site], problem) if site in self.inputs else getattr(problem, site)
            for site in INPUT_SITES
        )
        if k.shape[-3] != v.shape[-3]:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        return problem._replace(q=q, k=k, v=v)

    def read(self, site: str, heads: Sequence[int] | None = None) -> Tensor:
        """A copy of the values of these heads, or of all. Each head has K and V of its own."""
        count = self.out.shape[2]
        heads = range(count) if heads is None else heads
        if site == "out":
            return spec.select(self.out, 2, heads)
        if site == "pattern":
            return self.patterns_of(heads).transpose(1, 2)
        values = self._as_values(getattr(self.problem(), site))
        return spec.select(values, 2, [head * values.shape[2] // count for head in heads])

    def patterns_of(self, heads: Sequence[int]) -> Tensor:
        """[batch, heads, queries, keys]"""
        problem = self.problem(may_pack=False)
        if self.reweightings:
            own = autograd.chosen_pattern(
                _reweighting.with_dense_bias(problem, heads, self.reweightings), None
            )
        else:
            own = autograd.chosen_pattern(problem, heads)
        if not self.patterns.keys() & set(heads):
            return own
        return torch.stack([self.patterns.get(x, own[:, at]) for at, x in enumerate(heads)], 1)

    def written(self, site: str, heads: Sequence[int], values: Tensor) -> "Activations":
        """Once these heads have these values, which may broadcast."""
        if site == "out":
            return self._with(_with_heads(self.out, heads, values), {}, {})
        if site != "pattern":
            return self.with_inputs({site: _with_heads(self.read(site), heads, values)})
        shape = (*self.out.shape[:2], len(heads), self.arguments.sizes[2])
        patterns = dict(zip(heads, values.to(self.out).expand(shape).unbind(2), strict=True))
        return self._with(self.out, {}, patterns)._with_patterns_applied()

    def with_inputs(self, inputs: Mapping[str, Tensor]) -> "Activations":
        """Attends again, with these values for all heads."""
        changed = self._with(self.out, inputs, {})
        return changed._replace(
            out=changed._attended(changed.problem(not self.reweightings))
        )._with_patterns_applied()

    def reweighted(self, change: Reweighting) -> "Activations":
        changes, problem = (*self.reweightings, change), self.problem(may_pack=False)
        own = _reweighting.attend(problem, change.heads, changes).transpose(1, 2)
        patterns = dict(self.patterns)
        for head in patterns.keys() & set(change.heads):
            scaled = patterns[head] * change.of_pairs([head])[:, 0]
            total = scaled.sum(2, keepdim=True)
            patterns[head] = (scaled / total.where(total != 0, 1)).to(self.out)
        changed = self._replace(patterns=patterns, reweightings=changes)
        return changed.written("out", change.heads, own)._with_patterns_applied()

    def mass_on(self, marks: Tensor) -> Tensor:
        """From bool [batch, keys, sets] to each set's weight, [batch, queries, heads, sets].

        It is attention's output, where a key's value marks its sets.
        """
        problem = self.problem(may_pack=not self.reweightings)
        values = marks[:, :, None].to(problem.k).expand(-1, -1, problem.k.shape[-3], -1)
        masses = self._attended(
            problem._replace(v=_as_input(values, problem), dropout_p=0.0, seeds=None)
        )
        for head, pattern in self.patterns.items():
            masses[:, :, head] = pattern @ marks.to(pattern)
        return masses

    def problems_by_rows(self) -> Iterable[tuple[Tensor | None, Problem]]:
        """Each holds for some queries, [batch, queries], or for all. They have the reweightings."""
        if not self.reweightings:
            return [(None, self.problem())]
        return _reweighting.by_rows(self.problem(may_pack=False), self.reweightings)

    def _attended(self, problem: Problem) -> Tensor:
        if not self.reweightings:
            return self._as_values(autograd.attend(problem, needs_lse=False)[0])
        return self._as_values(
            _reweighting.attend(problem, range(self.out.shape[2]), self.reweightings)
        )

    def _with(
        self, out: Tensor, inputs: Mapping[str, Tensor], patterns: Mapping[int, Tensor]
    ) -> "Activations":
        inputs, patterns = {**self.inputs, **inputs}, {**self.patterns, **patterns}
        return Activations(self.arguments, out, inputs, patterns, self.reweightings)

    def _with_patterns_applied(self) -> "Activations":
        if not self.patterns:
            return self
        heads, problem = list(self.patterns), self.problem(may_pack=False)
        v = spec.used_rows(problem, problem.v).to(self.out.dtype)
        v = spec.select(v, 1, [head * v.shape[1] // self.out.shape[2] for head in heads])
        own = autograd.per_head_product(torch.stack(list(self.patterns.values()), 1), v, 1.0)
        return self.written("out", heads, own.transpose(1, 2))

    def _as_values(self, x: Tensor) -> Tensor:
        """A packed problem has the batch's rows end to end."""
        if x.ndim == 4:
            return x.transpose(1, 2)
        return torch.unflatten(x.transpose(0, 1), 0, (self.arguments.sizes[0], -1))


class AttentionCall(NamedTuple):
    """What a hook gets, whichever adapter caught the call."""

    layer: int  # its number
    depth: int  # how often that layer has attended before in this run
    activations: Activations
    layout: TokenLayout
    run: Run

    def tokens_at(self, site: str) -> TokenSpan:
        return self.layout.keys() if site in KEY_SITES else self.layout.queries()


def checked_site(site: str, allowed: Sequence[str] = tuple(STAGE_OF)) -> str:
    if not isinstance(site, str) or site not in allowed:
        raise ValueError(f"site is {site!r}, and must be one of {', '.join(allowed)}")
    return site


def _as_input(values: Tensor, problem: Problem) -> Tensor:
    return values.transpose(1, 2) if problem.q.ndim == 4 else values.flatten(0, 1).transpose(0, 1)


def _with_heads(values: Tensor, heads: Sequence[int], new: Tensor) -> Tensor:
    count = values.shape[2]
    new = new.to(values).expand(*values.shape[:2], len(heads), values.shape[3])
    if [*heads] == [*range(count)]:
        return new.clone(memory_format=torch.contiguous_format)
    order = [count + heads.index(x) if x in heads else x for x in range(count)]
    return spec.select(torch.cat([values, new], 2), 2, order)
