"""Attention on several devices, split over heads or over tokens. Only __all__ is public."""

from attnhead_ext.distributed._ring import gather_tokens, ring_attention, shard_tokens
from attnhead_ext.distributed._tensor_parallel import TensorParallelShard as TensorParallelShard
from attnhead_ext.distributed._tensor_parallel import tensor_parallel

__all__ = ["gather_tokens", "ring_attention", "shard_tokens", "tensor_parallel"]
