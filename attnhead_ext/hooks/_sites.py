"""The places in an attention call where heads can be read and changed.

A site's values are [batch, tokens, heads, dim]. The tokens are keys for "k" and "v", and otherwise
queries. A pattern's dim is its keys.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.hooks._call import Call, shown
from attnhead_ext.spec import Problem

# Hooks run by stage, so that attending again never undoes another hook's change.
STAGE_OF = {"q": 0, "k": 0, "v": 0, "pattern": 1, "out": 2}
LAST_STAGE = 3
INPUT_SITES, KEY_SITES = ("q", "k", "v"), ("k", "v")


class EditedCall:
    """A Call whose `problem` has other inputs. In all else it is the original, cache and all."""

    def __init__(
        self, call: Call, inputs: Mapping[str, Tensor], patterns: Mapping[int, Tensor]
    ) -> None:
        """`inputs` are by site. `patterns` are by head, each [batch, queries, keys]."""
        is_edited = isinstance(call, EditedCall)
        earlier: Any = call
        self.original: Call = earlier.original if is_edited else call
        self.inputs: dict[str, Tensor] = {**(earlier.inputs if is_edited else {}), **inputs}
        self.patterns: dict[int, Tensor] = {**(earlier.patterns if is_edited else {}), **patterns}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def problem(self, may_pack: bool = True) -> Problem:
        problem = self.original.problem(may_pack)
        q, k, v = (
            _as_input(self.inputs[site], problem) if site in self.inputs else getattr(problem, site)
            for site in INPUT_SITES
        )
        if k.shape[-3] != v.shape[-3]:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        return problem._replace(q=q, k=k, v=v)


def _as_input(values: Tensor, problem: Problem) -> Tensor:
    return values.transpose(1, 2) if problem.q.ndim == 4 else values.flatten(0, 1).transpose(0, 1)


def _as_values(x: Tensor, call: Call) -> Tensor:
    """A packed problem has the batch's rows end to end."""
    return x.transpose(1, 2) if x.ndim == 4 else x.transpose(0, 1).unflatten(0, (len(call.q), -1))


def read(call: Call, out: Tensor, site: str, heads: Sequence[int] | None = None) -> Tensor:
    """A copy of the values of these heads, or of all. Each head has K and V of its own."""
    heads = range(out.shape[2]) if heads is None else heads
    if site == "out":
        return spec.select(out, 2, heads)
    if site == "pattern":
        return patterns_of(call, heads).transpose(1, 2)
    values = _as_values(getattr(call.problem(), site), call)
    return spec.select(values, 2, [head * values.shape[2] // out.shape[2] for head in heads])


def written(
    call: Call, out: Tensor, site: str, heads: Sequence[int], values: Tensor
) -> tuple[Call, Tensor]:
    """The call and its output once these heads have these values, which may broadcast."""
    if site == "out":
        return call, _with_heads(out, heads, values)
    if site == "pattern":
        shape = (*out.shape[:2], len(heads), call.k.shape[2])
        patterns = dict(zip(heads, values.to(out).expand(shape).unbind(2), strict=True))
        edited = EditedCall(call, {}, patterns)
        return edited, _with_patterns(edited, out)
    return with_inputs(call, {site: _with_heads(read(call, out, site), heads, values)})


def with_inputs(call: Call, inputs: Mapping[str, Tensor]) -> tuple[Call, Tensor]:
    """Attends again, with these values for all heads."""
    edited = EditedCall(call, inputs, {})
    out, _ = autograd.attend(edited.problem(), needs_lse=False)
    return edited, _with_patterns(edited, _as_values(out, call))


def patterns_of(call: Call, heads: Sequence[int]) -> Tensor:
    """[batch, heads, queries, keys]"""
    patterns = autograd.chosen_pattern(call.problem(may_pack=False), heads)
    changed = call.patterns if isinstance(call, EditedCall) else {}
    if not changed.keys() & set(heads):
        return patterns
    return torch.stack([changed.get(x, patterns[:, place]) for place, x in enumerate(heads)], 1)


def real_keys(call: Call) -> Tensor:
    """bool [batch, keys]: those that the mask shows to some query."""
    problem, keys = call.problem(), call.k.shape[2]
    real = call.q.new_ones(len(call.q), keys, dtype=torch.bool)
    if (mask := problem.dense_mask()) is not None:
        real = real & shown(spec.without_expansion(mask)).any(2).any(1)
    if problem.kv_lengths is not None:
        real = real & (torch.arange(keys, device=real.device) < problem.kv_lengths[:, None])
    return real


def _with_patterns(call: EditedCall, out: Tensor) -> Tensor:
    if not call.patterns:
        return out
    heads, problem = list(call.patterns), call.problem(may_pack=False)
    v = spec.used_rows(problem, problem.v).to(out.dtype)
    v = spec.select(v, 1, [head * v.shape[1] // out.shape[2] for head in heads])
    own = autograd.per_head_product(torch.stack(list(call.patterns.values()), 1), v, 1.0)
    return _with_heads(out, heads, own.transpose(1, 2))


def _with_heads(values: Tensor, heads: Sequence[int], new: Tensor) -> Tensor:
    count = values.shape[2]
    new = new.to(values).expand(*values.shape[:2], len(heads), values.shape[3])
    order = [count + heads.index(x) if x in heads else x for x in range(count)]
    return spec.select(torch.cat([values, new], 2), 2, order)


def checked_site(site: str, allowed: Sequence[str] = tuple(STAGE_OF)) -> str:
    if not isinstance(site, str) or site not in allowed:
        raise ValueError(f"site is {site!r}, and must be one of {', '.join(allowed)}")
    return site
