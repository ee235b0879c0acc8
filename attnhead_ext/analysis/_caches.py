"""Caches for an attached model, in which only some heads keep every token."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import hf
from attnhead_ext.analysis._inputs import has_transformers_interface
from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._names import Names
from attnhead_ext.analysis._tables import HeadTable, grid_of, head_table
from attnhead_ext.hooks import Layer
from attnhead_ext.spec import checked_count

WINDOW, KEEP_FIRST = 256, 4
_KINDS_OF_LAYER = {"full_attention", "sliding_attention", "chunked_attention"}


def cache(
    attached: Attached,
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
    places = None if whole is None else attached.by_layer(whole)
    if others := (places or {}).keys() - set(numbers):
        raise ValueError(f"whole names a head of layer {min(others)}, which has no cache")
    plans = [
        hf.CachePlan(
            attached.layers[number].heads,
            in_int8=dtype is not None,
            whole=None if places is None else places.get(number, []),
            window=window,
            keep_first=keep_first,
        )
        for number in numbers
    ]
    return hf.new_cache(plans, _KeptTable([copy.copy(x) for x in attached.layers], numbers))


def cached_layers(attached: Attached) -> list[int]:
    """Our numbers of the layers that a cache has, in its order."""
    model: Any = attached.model
    if not has_transformers_interface(model):
        raise NotImplementedError(
            f"a cache needs a transformers model, and this is a {attached.family}. If it has one "
            "inside, attach to that"
        )
    attached.require_our_back_end()
    decoders = [
        (getattr(site.module, "layer_idx", None), number)
        for number, site in enumerate(attached.sites)
        if isinstance(site.layer, hf.Layer) and site.layer.kind == "decoder"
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


@dataclass
class _KeptTable:
    layers: list[Layer]  # as they were when the cache was made
    numbers: list[int]

    def __call__(self, shares: Sequence[Tensor]) -> HeadTable:
        grid = grid_of(self.layers, dict(zip(self.numbers, shares, strict=True)))
        note = (
            "The share of the tokens seen that each head still has. A group's heads share theirs."
        )
        return head_table(grid, "kept", note)
