"""Where each family of models keeps its heads' weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from attnhead_ext.capture._layer import Layer


@dataclass(frozen=True)
class Family:
    """Paths start at a block, but those of the first, last and memory norm at the base model.

    In those, {stack} stands for the block's encoder or decoder.
    """

    attention: str
    qkv: tuple[str, ...]  # three projections, or one that makes all three
    out: str
    norm: str  # before attention; or with `first_norm`, the block's last, which the next one reads
    last_norm: str | None = None
    first_norm: str | None = None
    middle_norm: str | None = None  # with `first_norm`: on the residual stream, after attention
    out_norm: str | None = None  # on attention's output alone
    out_scale: str | None = None  # a parameter that multiplies that output
    memory_norm: str | None = None  # what cross-attention's keys come from, without `first_norm`
    rotary: bool = False
    is_transposed: bool = False  # its projections keep their weights as [inputs, outputs]
    interleaves: bool = False  # its one projection makes a head's Q, K and V side by side

    def block_at(self, model: nn.Module, attention: str) -> nn.Module:
        return model.get_submodule(attention.removesuffix(f".{self.attention}"))


def _inside(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in names)


_GPT2 = Family("attn", ("attn.c_attn",), "attn.c_proj", "ln_1", "ln_f", is_transposed=True)
_BERT = Family(
    "attention.self",
    _inside("attention.self", "query", "key", "value"),
    "attention.output.dense",
    "output.LayerNorm",
    first_norm="embeddings.LayerNorm",
    middle_norm="attention.output.LayerNorm",
)
_DISTILBERT = Family(
    "attention",
    _inside("attention", "q_lin", "k_lin", "v_lin"),
    "attention.out_lin",
    "output_layer_norm",
    first_norm="embeddings.LayerNorm",
    middle_norm="sa_layer_norm",
)
_QKV = ("q_proj", "k_proj", "v_proj")
_VIT = Family(
    "attention", _inside("attention", *_QKV), "attention.o_proj", "layernorm_before", "layernorm"
)
_LLAMA_PATHS = ("self_attn", _inside("self_attn", *_QKV), "self_attn.o_proj", "input_layernorm")
_LLAMA = Family(*_LLAMA_PATHS, "norm", rotary=True)
_GEMMA2 = Family(*_LLAMA_PATHS, "norm", out_norm="post_attention_layernorm", rotary=True)

_PHI3 = replace(_LLAMA, qkv=("self_attn.qkv_proj",))
_GPT_NEOX = Family(
    "attention",
    ("attention.query_key_value",),
    "attention.dense",
    "input_layernorm",
    "final_layer_norm",
    rotary=True,
    interleaves=True,
)
_DINOV2 = replace(_VIT, norm="norm1", out_scale="layer_scale1.lambda1")


def _like_bart(attention: str, norm: str, **others: Any) -> Family:
    return Family(attention, _inside(attention, *_QKV), f"{attention}.out_proj", norm, **others)


_BART = [
    _like_bart(
        name,
        "final_layer_norm",
        first_norm="{stack}.layernorm_embedding",
        middle_norm="self_attn_layer_norm",
    )
    for name in ("self_attn", "encoder_attn")
]
_WHISPER = [
    _like_bart(name, f"{name}_layer_norm", memory_norm="encoder.layer_norm")
    for name in ("self_attn", "encoder_attn")
]
_T5 = [
    Family(
        name,
        _inside(name, *"qkv"),
        f"{name}.o",
        "layer_norm",
        memory_norm="encoder.final_layer_norm",
    )
    for name in ("SelfAttention", "EncDecAttention")
]

_LLAMA_KIND = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gpt_oss", "olmo")
# The code of these takes any number of heads, so theirs can be cut out, and their caches shrink.
_CUT = {
    "gpt2": _GPT2,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "distilbert": _DISTILBERT,
    "vit": _VIT,
    **dict.fromkeys(_LLAMA_KIND, _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA2),
}
_OF_ONE_STREAM = _CUT | {"phi3": _PHI3, "gpt_neox": _GPT_NEOX, "dinov2": _DINOV2}
# For these we know only what each head reads and writes, and not the way from there to the logits.
_OTHERS = {"bart": _BART, "whisper": _WHISPER, "t5": _T5} | {
    name: [_like_bart("self_attn", "layer_norm1")]
    for name in ("clip", "clip_text_model", "clip_vision_model")
}
_FAMILIES = {name: [family] for name, family in _OF_ONE_STREAM.items()} | _OTHERS


def can_be_cut(model: Any) -> bool:
    config = model.config
    return config.model_type in _CUT and not getattr(config, "add_cross_attention", False)


def modules_of_one_stream(model: Any, layers: Mapping[str, Layer]) -> list[nn.Module]:
    """Those around these attention modules, or none unless they make up one residual stream."""
    family = _OF_ONE_STREAM.get(model.config.model_type)
    if family is None or any(layer.kind == "cross" for layer in layers.values()):
        return []
    return [family.block_at(model, path) for path in layers]


def family_of(model: Any, path: str, layer: Layer, task: str) -> Family:
    """For the attention module at this path."""
    kind = model.config.model_type
    if kind not in _FAMILIES:
        raise NotImplementedError(
            f"{task} does not know the weights of the {kind} family, only those of "
            f"{', '.join(_FAMILIES)}"
        )
    if layer.kind == "cross" and not model.config.is_encoder_decoder:
        raise NotImplementedError(f"{task} does not know the {kind} family with cross-attention")
    return next(x for x in _FAMILIES[kind] if path.endswith(f".{x.attention}"))
