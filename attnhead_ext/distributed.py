"""Attention on several devices, split over heads or over tokens. Only __all__ is public."""

from attnhead_ext.nn._tensor_parallel import tensor_parallel
from attnhead_ext.ops._ring import gather_tokens, ring_attention, shard_tokens

__all__ = ["gather_tokens", "ring_attention", "shard_tokens", "tensor_parallel"]
