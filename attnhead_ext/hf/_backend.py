"""The attention function that transformers calls."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils import output_capturing

from attnhead_ext.hf import _call, _mask
from attnhead_ext.ops import _dense
from attnhead_ext.ops._attention_function import attend

NAME = "attnhead"


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, _mask.describe)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *numbers: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, [batch, queries, heads, dim], and the patterns if they are wanted."""
    call = _call.checked(module, query, key, value, attention_mask, *numbers, **options)
    return _run(call, options.get("output_attentions") or _patterns_are_collected())


def _run(call: _call.Call, shows_patterns: bool) -> tuple[Tensor, Tensor | None]:
    if shows_patterns:
        out, patterns = _dense.attend(call.problem(may_pack=False))
        return out.transpose(1, 2).contiguous(), patterns
    out, _ = attend(call.problem(), needs_lse=False)
    if out.ndim == 3:
        return out.transpose(0, 1).unflatten(0, (len(call.q), call.q.shape[2])), None
    return out.transpose(1, 2), None


def _patterns_are_collected() -> bool:
    """Some models do not pass `output_attentions` on, and it may come from their configuration."""
    collected = output_capturing._active_collector.get()
    return bool(collected) and any(name.endswith("attentions") for name in collected)
