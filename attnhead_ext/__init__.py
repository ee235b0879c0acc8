"""Attention heads on hand-written CUDA and CPU kernels. Only the names in __all__ are public."""

from attnhead_ext import _released_names, distributed, flash_attn, hf, reference
from attnhead_ext.analysis import attach, load
from attnhead_ext.functional import (
    aggregate_values,
    attention,
    attention_packed,
    attention_paged,
    attention_pattern,
    explain,
    flex_attention,
    head_stats,
    masked_softmax,
    merge_attention,
    qk_scores,
    scaled_dot_product_attention,
    sparse_mask,
)
from attnhead_ext.nn import AttentionHead, LowRank, MultiheadAttention
from attnhead_ext.spec import HeadStats

_released_names.install()

__all__ = [
    "AttentionHead",
    "HeadStats",
    "LowRank",
    "MultiheadAttention",
    "aggregate_values",
    "attach",
    "attention",
    "attention_packed",
    "attention_paged",
    "attention_pattern",
    "distributed",
    "explain",
    "flash_attn",
    "flex_attention",
    "head_stats",
    "hf",
    "load",
    "masked_softmax",
    "merge_attention",
    "qk_scores",
    "reference",
    "scaled_dot_product_attention",
    "sparse_mask",
]
