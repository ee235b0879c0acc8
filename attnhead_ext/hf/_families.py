"""Where each family of models keeps its heads' weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.hf._layer import Layer


@dataclass(frozen=True)
class Family:
    """Paths start at a block, but those of the first and last norm at the base model."""

    attention: str
    qkv: tuple[str, ...]  # three projections, or one that makes all three
    out: str
    norm: str  # before attention; or with `first_norm`, the block's last, which the next one reads
    last_norm: str | None = None
    first_norm: str | None = None
    middle_norm: str | None = None  # with `first_norm`: on the residual stream, after attention
    out_norm: str | None = None  # on attention's output alone
    rotary: bool = False

    def block_at(self, model: nn.Module, attention: str) -> nn.Module:
        return model.get_submodule(attention.removesuffix(f".{self.attention}"))


def _inside(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in names)


_GPT2 = Family("attn", ("attn.c_attn",), "attn.c_proj", "ln_1", "ln_f")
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

_LLAMA_KIND = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gpt_oss")
_FAMILIES = {
    "gpt2": _GPT2,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "distilbert": _DISTILBERT,
    "vit": _VIT,
    **dict.fromkeys(_LLAMA_KIND, _LLAMA),
    "gemma2": _GEMMA2,
}


def block_modules(model: Any, layers: Mapping[str, Layer]) -> list[nn.Module]:
    """Those around these attention modules, or none if the family is unknown."""
    family = _FAMILIES.get(model.config.model_type)
    if family is None or any(layer.kind == "cross" for layer in layers.values()):
        return []
    return [family.block_at(model, path) for path in layers]


def family_of(model: Any, layers: Iterable[Layer], task: str) -> Family:
    kind = model.config.model_type
    if kind not in _FAMILIES:
        raise NotImplementedError(
            f"{task} does not know the weights of the {kind} family, only those of "
            f"{', '.join(_FAMILIES)}"
        )
    if any(layer.kind == "cross" for layer in layers):
        raise NotImplementedError(f"{task} does not know the {kind} family with cross-attention")
    return _FAMILIES[kind]


class Block:
    """One layer's weights."""

    def __init__(self, model: Any, family: Family, path: str, layer: Layer) -> None:
        self.family, self.layer = family, layer
        self.module = family.block_at(model, path)
        self.attention = model.get_submodule(path)
        self.d_head: int = (
            getattr(self.attention, "head_dim", None) or self.attention.attention_head_size
        )
        self.group: int = layer.built // getattr(model.config, "num_key_value_heads", layer.built)
        for name in (*family.qkv, family.out) if layer.heads else ():
            part = self.module.get_submodule(name)
            if type(part) is not nn.Linear and not is_transposed(part):
                raise NotImplementedError(
                    f"{name} of this {model.config.model_type} model is a {type(part).__module__}."
                    f"{type(part).__name__}; merge adapters and undo quantization first"
                )

    def kv_heads(self, heads: tuple[int, ...]) -> list[int]:
        """The numbers of the KV heads that these heads read."""
        return sorted({head // self.group for head in heads})

    def weights(self) -> list[Tensor]:
        """W_Q, W_K and W_V, [heads, d_model, d_head], and W_O, [heads, d_head, d_model]."""
        reading = [self._matrix(path) for path in self.family.qkv]
        reading = reading if len(reading) == 3 else list(reading[0].chunk(3, 1))
        q, k, v = (x.view(len(x), -1, self.d_head).transpose(0, 1) for x in reading)
        kv_heads = self.kv_heads(self.layer.heads)
        own = [kv_heads.index(head // self.group) for head in self.layer.heads]
        return [q, k[own], v[own], self.out_weights()]

    def out_weights(self) -> Tensor:
        """W_O alone."""
        return torch.unflatten(self._matrix(self.family.out), 0, (-1, self.d_head))

    @property
    def out_norm(self) -> nn.Module | None:
        path = self.family.out_norm
        return None if path is None else self.module.get_submodule(path)

    @property
    def stream_norms(self) -> list[nn.Module]:
        """Those that the residual stream itself goes through, after attention."""
        middle = self.family.middle_norm
        return [
            *map(self.module.get_submodule, () if middle is None else (middle, self.family.norm))
        ]

    def _matrix(self, path: str) -> Tensor:
        """[inputs, outputs]"""
        part: Any = self.module.get_submodule(path)
        weight: Tensor = part.weight.detach()
        return weight if is_transposed(part) else weight.T


def is_transposed(projection: nn.Module) -> bool:
    """GPT-2's projections keep their weight as [inputs, outputs]."""
    return type(projection).__name__ == "Conv1D"
