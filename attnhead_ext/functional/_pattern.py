"""Looking at heads: their patterns, and statistics of those."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from attnhead_ext import autograd, spec
from attnhead_ext.functional._inputs import Mask, describe_call
from attnhead_ext.spec import HeadStats


def attention_pattern(
    q: Tensor,
    k: Tensor,
    mask: Mask = None,
    *,
    heads: Sequence[int] | None = None,
    rows: slice | Sequence[int] | None = None,
    **options: Unpack[spec.Options],
) -> Tensor:
    """The weights of `attention(q, k, v, mask, **options)`: [..., heads, rows, keys].

    `heads` and `rows` choose heads and queries, in the order given. It is differentiable.
    """
    problem = describe_call(q, k, None, mask, **options)
    if autograd.is_free_to_read(problem.q) and autograd.is_ordinary(problem):
        problem.require_valid_values()
    own_heads = None if heads is None else _indices("heads", heads, problem.q.shape[-3])
    own_rows = None if rows is None else _indices("rows", rows, problem.q.shape[-2])
    pattern = autograd.chosen_pattern(problem, own_heads, own_rows)
    return spec.shaped_like_inputs(pattern, q, k) if heads is None else pattern


def head_stats(
    q: Tensor,
    k: Tensor,
    mask: Mask = None,
    *,
    targets: Tensor | None = None,
    stats: Iterable[str] | None = None,
    **options: Unpack[spec.Options],
) -> HeadStats:
    """Describes the pattern of `attention(q, k, v, mask, **options)`. There is no gradient.

    Args:
        targets: integers that broadcast to [..., heads, queries]: a key for each query. One that is
            no key, such as -1, has no mass.
        stats: the names of the fields to compute. The default is all but key_max, with
            target_mass only if there are targets.
    """
    problem = describe_call(q, k, None, mask, **options)
    if problem.dropout_p:
        raise ValueError("dropout_p must be 0: statistics are of the pattern before dropout")
    wanted = spec.wanted_statistics(stats, targets is not None)
    if targets is not None:
        targets = spec.checked_integers("targets", targets, q)
        spec.require_broadcast("targets", targets, "the queries'", problem.q.shape[:-1])
        targets = targets.expand(problem.q.shape[:-1])
    found = autograd.statistics(problem, wanted, targets)
    return spec.map_stats(lambda x: spec.shaped_like_inputs(x, q, k), found)


def _indices(name: str, chosen: Any, count: int) -> Sequence[int]:
    """Negative ones count from the end."""
    if isinstance(chosen, slice):
        return range(count)[chosen]
    listed = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    if not isinstance(listed, Sequence) or any(
        isinstance(x, bool) or not hasattr(x, "__index__") for x in listed
    ):
        raise TypeError(f"{name} is {chosen!r:.40}, and must be a slice or a list of integers")
    for index in listed:
        if not -count <= index < count:
            raise ValueError(f"{name} has {index}, but there are only {count}")
    return [operator.index(index) % count for index in listed]
