"""The modules that earlier releases had things in. Pickles name them, so they must still import."""

import sys
from types import ModuleType, SimpleNamespace

from attnhead_ext import analysis, distributed, functional, hooks, spec
from attnhead_ext.distributed import TensorParallelShard

_MOVED: dict[str, dict[str, object]] = {
    "ops": {},
    "ops._attention": {"attention": functional.attention},
    "ops._merge": {"merge_attention": functional.merge_attention},
    "ops._packed": {"attention_packed": functional.attention_packed},
    "ops._pattern": {"attention_pattern": functional.attention_pattern},
    "ops._sdpa": {"scaled_dot_product_attention": functional.scaled_dot_product_attention},
    "ops._statistics": {"HeadStats": spec.HeadStats, "head_stats": functional.head_stats},
    "ops._stages": {
        "qk_scores": functional.qk_scores,
        "masked_softmax": functional.masked_softmax,
        "aggregate_values": functional.aggregate_values,
    },
    "ops._ring": {
        "ring_attention": distributed.ring_attention,
        "shard_tokens": distributed.shard_tokens,
        "gather_tokens": distributed.gather_tokens,
    },
    # In the hooks of a model that was pickled inside a block. Opening it drops those.
    "analysis._queries": {"Queries": hooks.Queries, "QueryFinder": SimpleNamespace},
    "analysis._prune": {
        "_EmptyProjection": analysis.EmptyProjection,
        "_require_our_back_end": analysis.require_our_back_end,
    },
    "nn._tensor_parallel": {
        "tensor_parallel": distributed.tensor_parallel,
        "_Shard": TensorParallelShard,
    },
}


def install() -> None:
    for path, members in _MOVED.items():
        module = sys.modules[f"attnhead_ext.{path}"] = ModuleType(f"attnhead_ext.{path}")
        vars(module).update(members)
