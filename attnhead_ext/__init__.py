"""Attention heads on hand-written CUDA and CPU kernels. Only the names in __all__ are public."""

from attnhead_ext import distributed, hf, reference
from attnhead_ext.analysis._heads import attach, load
from attnhead_ext.nn._head import AttentionHead
from attnhead_ext.nn._low_rank import LowRank
from attnhead_ext.nn._multihead import MultiheadAttention
from attnhead_ext.ops._attention import attention
from attnhead_ext.ops._merge import merge_attention
from attnhead_ext.ops._packed import attention_packed
from attnhead_ext.ops._pattern import attention_pattern
from attnhead_ext.ops._sdpa import scaled_dot_product_attention
from attnhead_ext.ops._stages import aggregate_values, masked_softmax, qk_scores
from attnhead_ext.ops._statistics import HeadStats, head_stats

__all__ = [
    "AttentionHead",
    "HeadStats",
    "LowRank",
    "MultiheadAttention",
    "aggregate_values",
    "attach",
    "attention",
    "attention_packed",
    "attention_pattern",
    "distributed",
    "head_stats",
    "hf",
    "load",
    "masked_softmax",
    "merge_attention",
    "qk_scores",
    "reference",
    "scaled_dot_product_attention",
]
