"""Caches for an attached model, in which only some heads keep every token."""

from typing import Any

import torch

from attnhead_ext.caches._cache_plan import CachePlan, KeptTable
from attnhead_ext.capture import Attachment, Names, by_layer
from attnhead_ext.spec import checked_count

WINDOW, KEEP_FIRST = 256, 4
_KINDS_OF_LAYER = {"full_attention", "sliding_attention", "chunked_attention"}


def cache(
    attached: Attachment,
    whole: Names | None = None,
    window: int = WINDOW,
    keep_first: int = KEEP_FIRST,
    dtype: torch.dtype | None = None,
) -> Any:
    numbers = cached_layers(attached)
    if dtype not in (None, torch.int8):
        raise ValueError(f"dtype is {dtype!r}, and must be torch.int8, or None for the model's")
    window = checked_count("window", window, least=1)
    keep_first = checked_count("keep_first", keep_first, least=0)
    if whole is None and (window, keep_first) != (WINDOW, KEEP_FIRST):
        raise ValueError(
            "window and keep_first need whole, which names the heads that keep every token. "
            "For a window in all heads, pass whole=[]"
        )
    places = None if whole is None else by_layer(attached.layers, whole)
    if others := (places or {}).keys() - set(numbers):
        raise ValueError(f"whole names a head of layer {min(others)}, which has no cache")
    rotary = getattr(attached.model.config.get_text_config(), "rope_parameters", None) or {}
    plans = [
        CachePlan(
            attached.layers[number].heads,
            in_int8=dtype is not None,
            whole=None if places is None else places.get(number, []),
            window=window,
            keep_first=keep_first,
            rotary_share=rotary.get("partial_rotary_factor") or 1,
        )
        for number in numbers
    ]
    from attnhead_ext.caches._cache import HeadCache  # which imports transformers

    return HeadCache.of(plans, KeptTable([x.names_only() for x in attached.layers], numbers))


def cached_layers(attached: Attachment) -> list[int]:
    """Our numbers of the layers that a cache has, in its order."""
    model: Any = attached.model
    attached.require_transformers("a cache", may_be_wrapped=True)
    attached.require_our_back_end()
    decoders = [
        (getattr(site.module, "layer_idx", None), number)
        for number, site in enumerate(attached.sites)
        if site.layer in attached.models.layers.values() and site.layer.kind == "decoder"
    ]
    config, numbers = model.config.get_text_config(), dict(decoders)
    count = getattr(config, "num_hidden_layers", 0)
    if (
        model.config.is_encoder_decoder
        or any(layer.kind == "cross" for layer in attached.layers)
        or not set(getattr(config, "layer_types", None) or ()) <= _KINDS_OF_LAYER
        or not (0 < len(decoders) == count and numbers.keys() == set(range(count)))
    ):
        raise NotImplementedError(
            "a cache needs a decoder whose layers all have causal self-attention and no other "
            f"state, which this {attached.family} model is not"
        )
    return [numbers[index] for index in range(count)]
