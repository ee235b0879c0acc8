"""The operators for statistics of the pattern. They have no derivatives, so all is detached."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from attnhead_ext import kernels
from attnhead_ext.autograd._operator import Operator, Tensors
from attnhead_ext.autograd._shards import on_shards
from attnhead_ext.compat import torch_internals
from attnhead_ext.spec import STATISTICS, HeadStats, HeadStatsWithKeyMax, Problem, stats_from


def statistics(
    problem: Problem,
    wanted: Collection[str],
    targets: Tensor | None = None,
    counted: Tensor | None = None,
) -> HeadStats:
    """Only `counted` queries count for the keys. It and `targets` are [*batch, heads, queries]."""
    problem = problem._replace(v=problem.k[..., :0], seeds=None, dropout_p=0.0, tokens_first=False)
    targets = targets.long() if targets is not None and "target_mass" in wanted else None
    tensors = [x if x is None else x.detach() for x in (*problem.tensors(), targets, counted)]
    flags = {name: name in wanted for name in HeadStats._fields}

    def run(*own: Tensor | None) -> list[Tensor]:
        own_problem, found = problem.with_tensors(own[:-2]), []
        if any(flags.values()) or not wanted:
            found += _statistics(_Request(own_problem, own[-2], own[-1], **flags))
        if "key_max" in wanted:
            found.append(_key_max(_KeyMaxRequest(own_problem, own[-1])))
        return [x for x in found if x is not None]

    found = on_shards(run, tensors, [*problem.heads_dims(), *[problem.q.ndim - 3] * 2])
    return stats_from(dict(zip([x for x in STATISTICS if x in wanted], found, strict=True)))


class _Request(NamedTuple):
    problem: Problem
    targets: Tensor | None
    counted: Tensor | None
    # Which fields of HeadStats are wanted.
    entropy: bool
    max_logit: bool
    argmax: bool
    key_mass: bool
    target_mass: bool

    def wanted(self) -> list[str]:
        return [name for name in HeadStats._fields if getattr(self, name)]


class _Statistics(Operator[_Request]):
    name, arguments = "_statistics", _Request
    returns = "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"  # the fields of HeadStats

    def allocate(self, call: _Request) -> Tensors:
        return tuple(kernels.new_statistics(call.problem, call.wanted()))

    def run(self, backend: kernels.Backend, call: _Request) -> Tensors:
        return tuple(
            kernels.statistics(backend, call.problem, call.wanted(), call.targets, call.counted)
        )

    def takes_more_batch_dimensions(self, call: _Request) -> bool:
        return call.problem.query_spans is None


class _KeyMaxRequest(NamedTuple):
    problem: Problem
    counted: Tensor | None


class _KeyMax(Operator[_KeyMaxRequest]):
    """Apart from the others, because exported programs count on their operator's five results."""

    name, arguments, returns = "_key_max", _KeyMaxRequest, "Tensor"

    def allocate(self, call: _KeyMaxRequest) -> Tensor:
        return kernels.new_key_max(call.problem)

    def run(self, backend: kernels.Backend, call: _KeyMaxRequest) -> Tensor:
        return kernels.key_max(backend, call.problem, call.counted)

    def takes_more_batch_dimensions(self, call: _KeyMaxRequest) -> bool:
        return call.problem.query_spans is None


_statistics, _key_max = _Statistics(), _KeyMax()
torch_internals.register_container(
    HeadStatsWithKeyMax,
    lambda stats: [*stats, stats.key_max],
    lambda parts: stats_from(dict(zip(STATISTICS, parts, strict=True))),
)
