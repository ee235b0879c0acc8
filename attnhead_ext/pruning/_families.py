"""The families whose code takes any number of heads, so that theirs can be cut out.

All others are narrowed, which needs no description but does not shrink their caches.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from attnhead_ext.capture import BackendLayer, built_kv_heads
from attnhead_ext.probing import is_transposed

_HEAD_SIZES = ("head_dim", "attention_head_size")


@dataclass(frozen=True)
class Family:
    """Paths start at a block."""

    attention: str
    qkv: tuple[str, ...]  # three projections, or one that makes all three
    out: str
    is_transposed: bool = False  # its projections keep their weights as [inputs, outputs]


def _family(attention: str, qkv: tuple[str, ...], out: str) -> Family:
    return Family(attention, tuple(f"{attention}.{name}" for name in qkv), out)


_QKV = ("q_proj", "k_proj", "v_proj")
_BERT = _family("attention.self", ("query", "key", "value"), "attention.output.dense")
_LLAMA = _family("self_attn", _QKV, "self_attn.o_proj")
_FAMILIES = {
    "gpt2": Family("attn", ("attn.c_attn",), "attn.c_proj", is_transposed=True),
    "distilbert": _family("attention", ("q_lin", "k_lin", "v_lin"), "attention.out_lin"),
    "vit": _family("attention", _QKV, "attention.o_proj"),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "olmo"), _LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "gpt_oss"), _LLAMA),
}


def can_be_cut(model: Any) -> bool:
    config = model.config
    return config.model_type in _FAMILIES and not getattr(config, "add_cross_attention", False)


class ModelBlock:
    """The one around the attention module at this path."""

    def __init__(self, model: Any, path: str, layer: BackendLayer) -> None:
        self.layer, self.family = layer, _FAMILIES[model.config.model_type]
        self.module: nn.Module = model.get_submodule(path.removesuffix(f".{self.family.attention}"))
        self.attention = attention = model.get_submodule(path)
        self.d_head: int = next(filter(None, (getattr(attention, x, 0) for x in _HEAD_SIZES)))
        self.group = layer.built // built_kv_heads(attention, layer)
        for name in (*self.family.qkv, self.family.out) if layer.heads else ():
            part = self.module.get_submodule(name)
            if type(part) is not nn.Linear and not is_transposed(part):
                raise NotImplementedError(
                    f"{name} of this {model.config.model_type} model is a {type(part).__module__}."
                    f"{type(part).__name__}; merge adapters and undo quantization first"
                )
