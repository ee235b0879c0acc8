"""The reference for packed attention."""

import itertools
import math
from functools import partial

import attnhead_ext as ah
from targets import SEEDS, assert_attention_accurate, with_seeds


def packed_qkv(target, queries, keys, dim, dtype, **options):
    inputs = target.qkv(queries, keys, dim, dtype, **{"heads": (2, 1)} | options)
    return [tensor.transpose(0, 1).contiguous() for tensor in inputs]


def one_by_one(q, k, v, q_offsets, kv_offsets, return_lse=False, **options):
    # The empty sums keep each input on the graph when there is no sequence.
    learned = [x for x in (q, k, v, options.get("sinks")) if x is not None]
    out = q.new_zeros(*q.shape[:2], v.shape[-1]) + sum(x[:0].sum() for x in learned).to(q.dtype)
    lse = out.sum(-1).to(q.dtype if q.element_size() == 8 else q.float().dtype) - math.inf
    spans = (itertools.pairwise(offsets.tolist()) for offsets in (q_offsets, kv_offsets))
    for index, (queries, keys) in enumerate(zip(*spans, strict=True)):
        rows, keys = slice(*queries), slice(*keys)
        inputs = (x.transpose(0, 1) for x in (q[rows], k[keys], v[keys]))
        with with_seeds(SEEDS.flatten()[index * q.shape[1] :]):
            own = ah.reference.attention(*inputs, return_lse=True, **options)
        out[rows], lse[rows] = (x.transpose(0, 1) for x in own)
    return (out, lse) if return_lse else out


def assert_packed_accurate(inputs, q_offsets, kv_offsets, **options):
    ours, reference = (
        partial(attend, q_offsets=q_offsets, kv_offsets=kv_offsets)
        for attend in (ah.attention_packed, one_by_one)
    )
    assert_attention_accurate(ours, inputs, reference=reference, **options)
