"""The modules of a transformers model that call its back end, and what we keep on each."""

import re
import sys
from collections.abc import Container
from importlib import import_module
from typing import Any
from weakref import WeakSet

from torch import nn

from attnhead_ext._extras import require
from attnhead_ext.capture._layer import ATTRIBUTE, Layer
from attnhead_ext.capture._layout import Kind
from attnhead_ext.compat import stored, transformers_internals

BACKEND = "attnhead"
HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads")  # what modules call it

known_callers: WeakSet[nn.Module] = WeakSet()  # they have called our back end without a layer


def register() -> None:
    """Lets transformers' models take `attn_implementation="attnhead"`."""
    require("hf", "transformers")
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(BACKEND, import_module(f"{__package__}.backend").attention)
    AttentionMaskInterface.register(BACKEND, import_module(f"{__package__}.mask_rules").describe)


def is_transformers_model(module: object) -> bool:
    """There can be none before transformers is imported."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


@stored
class BackendLayer(Layer):
    """The back end finds it on the module."""

    kv_of_head: list[int] | None = None  # where pruning has left groups of different sizes

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()  # a pickled model may be opened in a process that has not attached any
        super().__setstate__(state)


def find_layers(model: Any, intercepted: Container[nn.Module] = ()) -> dict[str, BackendLayer]:
    """By path. Those that are attached or pruned have theirs already.

    The `intercepted` modules were seen to attend by torch's functions. Runs check the result: see
    TransformersModels.require_attended and require_none_missed.
    """
    layers: dict[str, BackendLayer] = {}
    for path, module in model.named_modules():
        own = vars(module).get(ATTRIBUTE)
        attends_otherwise = module in intercepted and has_foreign_forward(module)
        is_layer = (own is not None or _is_made_for_back_ends(module)) and not attends_otherwise
        if not (is_layer or module in known_callers):
            continue
        owners = (module, config_of(module, model))
        counts = (getattr(owner, name, None) for owner in owners for name in HEAD_COUNTS)
        count = next((x for x in counts if isinstance(x, int)), 0)
        layers[path] = own or BackendLayer(None, count, (*range(count),))
        layers[path].kind, layers[path].shares_queries = _kind(path, module, model), True
    return layers


def has_foreign_forward(module: nn.Module) -> bool:
    return not type(module).forward.__module__.startswith("transformers.")


def _is_made_for_back_ends(module: nn.Module) -> bool:
    """Such a module chooses one by its `config`, and has the attributes that back ends read."""
    own = vars(module)
    if "config" not in own or is_transformers_model(module):
        return False
    has_scale = "scaling" in own or "scale" in own
    return any(
        "is_causal" in own or (has_scale and "Attention" in kind.__name__)
        for kind in filter(transformers_internals.can_call_a_backend, type(module).__mro__)
    )


def built_kv_heads(attention: nn.Module, layer: Layer) -> int:
    """Before any pruning. Outside transformers, each head counts as having its own."""
    if not hasattr(attention, "num_key_value_groups"):
        return layer.built
    config = getattr(attention, "config", None)
    return getattr(config, "num_key_value_heads", None) or layer.built


def config_of(attention: nn.Module, model: Any) -> Any:
    return getattr(attention, "config", model.config)


def _kind(path: str, attention: nn.Module, model: Any) -> Kind:
    def says(*names: str) -> bool:
        return any(getattr(attention, name, False) for name in names)

    if says("is_cross_attention") or re.search("cross|encdec|encoder_attn", path.lower()):
        return "cross"
    config = getattr(attention, "config", None)
    if (stated := getattr(config, "is_causal", None)) is not None:  # transformers hands this on
        return "decoder" if stated else "encoder"
    is_silent = not any(hasattr(attention, x) for x in ("is_causal", "is_decoder"))
    if is_silent and config is model.config and model.can_generate():
        return "encoder" if config.is_encoder_decoder else "decoder"
    # CLIP's text tower says that it is causal only as it calls.
    is_clips = getattr(config, "model_type", "") == "clip_text_model"
    return "decoder" if is_clips or says("is_causal", "is_decoder") else "encoder"
