"""Groups of heads that pruning has left in different sizes. See csrc/common/groups.h."""

from collections.abc import Sequence
from itertools import accumulate

from attnhead_ext.spec._indexing import select
from attnhead_ext.spec._problem import Problem

MAX_UNEVEN_HEADS = 64


def group_ends(kv_of_head: Sequence[int]) -> int:
    """As a Problem holds them."""
    heads = range(len(kv_of_head) - 1)
    return sum([1 << head for head in heads if kv_of_head[head] != kv_of_head[head + 1]])


def with_even_groups(problem: Problem) -> Problem:
    """For code that has no map from heads to KV heads: each head gets a copy of its own.

    Where each KV head has its own pages, only their table is copied.
    """
    if not problem.group_ends:
        return problem
    ends = (problem.group_ends >> head & 1 for head in range(problem.q.shape[-3] - 1))
    kv_of_head = list(accumulate(ends, initial=0))
    if (table := problem.page_table) is not None and problem.kv_lengths is not None:
        table, lengths = (select(x, 1, kv_of_head) for x in (table, problem.kv_lengths))
        return problem._replace(page_table=table, kv_lengths=lengths, group_ends=0)
    k, v = (select(x, x.ndim - 3, kv_of_head) for x in (problem.k, problem.v))
    return problem._replace(k=k, v=v, group_ends=0)


def kv_heads_left(heads: Sequence[int], group: int) -> tuple[list[int], list[int] | None]:
    """The KV heads that these heads read. If that leaves uneven groups, also each head's place
    among those."""
    kv_heads = sorted({head // group for head in heads})
    kv_of_head = [kv_heads.index(head // group) for head in heads]
    is_even = kv_of_head == sorted([*range(len(kv_heads))] * (len(heads) // max(len(kv_heads), 1)))
    return kv_heads, None if is_even else kv_of_head


def with_only_heads(problem: Problem, heads: Sequence[int]) -> Problem:
    """The problem has even groups and no pages."""
    count = problem.q.shape[-3]
    kv_heads, kv_of_head = kv_heads_left(heads, count // problem.kv_heads)
    kv_heads = kv_heads if kv_of_head is None else [kv_heads[place] for place in kv_of_head]
    per_head = problem._replace(k=None, v=None)  # type: ignore[arg-type]
    tensors = [
        x if x is None or dim is None or x.shape[dim] != count else select(x, dim, heads)
        for x, dim in zip(per_head.tensors(), problem.heads_dims(), strict=True)
    ]
    k, v = (select(x, x.ndim - 3, kv_heads) for x in (problem.k, problem.v))
    return problem.with_tensors(tensors)._replace(k=k, v=v)
