"""What we keep about one attention module of a model. The back end finds it on the module."""

import re
from typing import Any

from torch import nn

from attnhead_ext import hooks
from attnhead_ext._extras import require
from attnhead_ext.hf._transformers_internals import calls_a_backend

BACKEND = "attnhead"
ATTRIBUTE = "_attnhead_layer"
HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads")  # what modules call it


def register() -> None:
    """Lets transformers' models take `attn_implementation="attnhead"`."""
    require("hf", "transformers")
    from attnhead_ext.hf import _backend

    _backend.register()


class Layer(hooks.Layer):
    kv_of_head: list[int] | None = None  # where pruning has left groups of different sizes

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()  # a pickled model may be opened in a process that has not attached any
        super().__setstate__(state)


def find_layers(model: Any) -> dict[str, Layer]:
    """By path, one for each module that calls transformers' attention back end.

    Those that are attached or pruned have theirs already.
    """
    layers: dict[str, Layer] = {}
    for path, module in model.named_modules():
        if not calls_a_backend(module):
            continue
        owners = (module, config_of(module, model))
        counts = (getattr(owner, name, None) for owner in owners for name in HEAD_COUNTS)
        count = next((x for x in counts if isinstance(x, int)), 0)
        layers[path] = getattr(module, ATTRIBUTE, None) or Layer(None, count, (*range(count),))
        layers[path].kind, layers[path].shares_queries = _kind(path, module), True
    return layers


def built_kv_heads(attention: nn.Module, layer: hooks.Layer) -> int:
    """Before any pruning. Outside transformers, each head counts as having its own."""
    if not hasattr(attention, "num_key_value_groups"):
        return layer.built
    config = getattr(attention, "config", None)
    return getattr(config, "num_key_value_heads", None) or layer.built


def config_of(attention: nn.Module, model: Any) -> Any:
    return getattr(attention, "config", model.config)


def _kind(path: str, attention: nn.Module) -> hooks.Kind:
    def says(*names: str) -> bool:
        return any(getattr(attention, name, False) for name in names)

    if says("is_cross_attention") or re.search("cross|encdec|encoder_attn", path.lower()):
        return "cross"
    config = getattr(attention, "config", None)
    if (stated := getattr(config, "is_causal", None)) is not None:  # transformers hands this on
        return "decoder" if stated else "encoder"
    # CLIP's text tower says that it is causal only as it calls.
    is_clips = getattr(config, "model_type", "") == "clip_text_model"
    return "decoder" if is_clips or says("is_causal", "is_decoder") else "encoder"
