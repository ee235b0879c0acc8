"""Statistics of every head's pattern, in memory linear in tokens."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.ops import _arguments, _blockwise, _fused, _options, _table
from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._library import Operator, register
from attnhead_ext.ops._problem import SCHEMA, TENSOR_FIELDS, Problem
from attnhead_ext.ops._shards import on_shards

_QUERIES_PER_SHARE = 128  # at least, for a CPU thread


class HeadStats(NamedTuple):
    """Each is [..., heads, queries], but key_mass is [..., heads, keys]. None if not asked for."""

    entropy: Tensor | None  # in nats
    max_logit: Tensor | None
    argmax: Tensor | None  # the first key with that logit, or -1 if the query sees none
    key_mass: Tensor | None  # the pattern's column sums
    target_mass: Tensor | None  # the weight on each query's target key


def head_stats(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None = None,
    *,
    targets: Tensor | None = None,
    stats: Iterable[str] | None = None,
    **options: Any,
) -> HeadStats:
    """Describes the pattern of `attention(q, k, v, mask, **options)`. There is no gradient.

    Args:
        targets: integers that broadcast to [..., heads, queries]: a key for each query. One that is
            no key, such as -1, has no mass.
        stats: the names of the fields to compute. The default is all, with target_mass only if
            there are targets.
    """
    problem = _options.problem_without_values(q, k, mask, **options)
    if problem.dropout_p:
        raise ValueError("dropout_p must be 0: statistics are of the pattern before dropout")
    wanted = wanted_names(stats, targets is not None)
    if targets is not None:
        targets = _options.per_query("targets", _options.integers("targets", targets, q), problem.q)
    found = statistics(problem, wanted, targets)
    return HeadStats(*(x if x is None else _arguments.shaped_like_inputs(x, q, k) for x in found))


def wanted_names(stats: Iterable[str] | None, has_targets: bool) -> list[str]:
    if stats is None:
        return [name for name in HeadStats._fields if name != "target_mass" or has_targets]
    names = [stats] if isinstance(stats, str) else list(stats)
    for name in names:
        if name not in HeadStats._fields:
            raise ValueError(f"stats has {name!r}, and may have {', '.join(HeadStats._fields)}")
    if "target_mass" in names and not has_targets:
        raise ValueError("stats has 'target_mass', which needs targets")
    return names


def statistics(
    problem: Problem,
    wanted: Sequence[str],
    targets: Tensor | None = None,
    counted: Tensor | None = None,
) -> HeadStats:
    """Only `counted` queries add to key_mass. It and `targets` are [*batch, heads, queries]."""
    problem = problem._replace(v=problem.k[..., :0], seeds=None, dropout_p=0.0, tokens_first=False)
    targets = targets.long() if targets is not None and "target_mass" in wanted else None
    tensors = [x if x is None else x.detach() for x in (*problem[:TENSOR_FIELDS], targets, counted)]
    flags = [name in wanted for name in HeadStats._fields]

    def run(*own: Tensor) -> list[Tensor]:
        found = _statistics(*own[:-2], *problem[TENSOR_FIELDS:], *own[-2:], *flags)
        return [x for x in found if x is not None]

    found = iter(on_shards(run, tensors, [*problem.heads_dims(), *[problem.q.ndim - 3] * 2]))
    return HeadStats(*(next(found) if flag else None for flag in flags))


class _Statistics(Operator):
    """Its arguments are detached, so it has no derivatives."""

    schema = (
        f"_statistics({SCHEMA}, Tensor? targets, Tensor? counted, "
        f"{', '.join(f'bool {name}' for name in HeadStats._fields)})"
        " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
    )

    @staticmethod
    def allocate(*arguments: Any) -> Any:
        """The values are those of a query in no sequence."""
        problem, flags = _problem_of(arguments), arguments[-len(HeadStats._fields) :]
        per_query, dtype = problem.q.shape[:-1], problem.arithmetic
        forms = (
            (per_query, 0, dtype),
            (per_query, -torch.inf, dtype),
            (per_query, -1, torch.long),
            ((*per_query[:-1], problem.k.shape[-2]), 0, dtype),
            (per_query, 0, dtype),
        )
        return tuple(
            problem.q.new_full(shape, value, dtype=dtype) if flag else None
            for (shape, value, dtype), flag in zip(forms, flags, strict=True)
        )

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Any:
        problem, found = _problem_of(arguments), HeadStats(*_Statistics.allocate(*arguments))
        given = arguments[len(problem) :][:2]
        per_query = (*given, found.entropy, found.max_logit, found.target_mass, found.argmax)
        if backend.cuda is None:
            _options.require_valid_values(problem)
        if not problem.has_no_queries():
            _fill_in(backend, problem, per_query, found.key_mass)
        return tuple(found)

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        pass

    @staticmethod
    def takes_more_batch_dimensions(*arguments: Any) -> bool:
        return _problem_of(arguments).query_spans is None


def _problem_of(arguments: Sequence[Any]) -> Problem:
    return Problem(*arguments[: len(Problem._fields)])


def _fill_in(
    backend: Backend, problem: Problem, per_query: Sequence[Tensor | None], key_mass: Tensor | None
) -> None:
    """`per_query` has the first fields of `Statistics` in csrc/common/params.h."""
    shares = 1
    if backend.cuda is None:
        most = min(-(-problem.q.shape[-2] // _QUERIES_PER_SHARE), 1024)
        shares = min(-(-backend.kernels.busy_tasks() // problem.q.shape[:-2].numel()), most)
    else:
        job = _table.Job.STATISTICS if key_mass is None else _table.Job.KEY_MASS
        if _table.choose(backend, problem, job) is _table.BLOCKWISE:
            return _blockwise.statistics(backend, problem, per_query, key_mass)
        problem = _fused.chunked_problem(problem)
    parts = None if key_mass is None else key_mass.unsqueeze(-2)
    if parts is not None and shares > 1:
        parts = parts.repeat_interleave(shares, -2)
    backend.kernels.statistics(
        problem.exported(backend), backend.handles(*per_query, parts), shares
    )
    if parts is not None and shares > 1:
        torch.sum(parts, -2, out=key_mass)


_statistics = register(_Statistics)
