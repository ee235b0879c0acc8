"""The modules. Import them from attnhead_ext."""

from attnhead_ext.nn._head import AttentionHead
from attnhead_ext.nn._low_rank import LowRank
from attnhead_ext.nn._multihead import MultiheadAttention
from attnhead_ext.nn._slices import keep_heads

__all__ = ["AttentionHead", "LowRank", "MultiheadAttention", "keep_heads"]
