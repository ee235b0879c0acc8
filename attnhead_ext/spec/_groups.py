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
