"""The modules. Import them from attnhead_ext."""

from attnhead_ext.nn._function import multi_head_attention_forward
from attnhead_ext.nn._head import AttentionHead
from attnhead_ext.nn._low_rank import LowRank
from attnhead_ext.nn._multihead import KEPT_HEADS, MultiheadAttention, as_ours, require_prunable
from attnhead_ext.nn._slices import keep_heads, mark_as_in_use, plain_parameter
from attnhead_ext.nn._torch_arguments import on_nested

__all__ = [
    "KEPT_HEADS",
    "AttentionHead",
    "LowRank",
    "MultiheadAttention",
    "as_ours",
    "keep_heads",
    "mark_as_in_use",
    "multi_head_attention_forward",
    "on_nested",
    "plain_parameter",
    "require_prunable",
]
