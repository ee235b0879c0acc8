"""What some attention modules are given, and do not tell their back end. A hook hands it on."""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture._transformers.generation import own_cache_among
from attnhead_ext.capture._transformers.layers import BACKEND, has_foreign_forward
from attnhead_ext.compat import stored_function, transformers_internals

OPTION = "attnhead_untold"


@dataclass
class Untold:
    # The offsets of a vision tower's windows or pictures. The module would attend once for each, so
    # it is told that there is one, and we attend to all in one packed call.
    windows: Tensor | None = None
    # Beside an indexer: [batch, keys + 1], how many real tokens come before each key.
    counts: Tensor | None = None
    held: Tensor | None = None  # bool [batch, keys]: those that a cut latent cache still has
    has_arrived: bool = False


def has_latent_keys(attention: nn.Module) -> bool:
    """Its cache holds a latent, from which it makes K and V again at each step."""
    return getattr(attention, "kv_lora_rank", None) is not None


def leaves_untold(attention: nn.Module) -> bool:
    names = _parameters(type(attention).forward)
    knows_more = (
        "cu_seqlens" in names or hasattr(attention, "indexer") or has_latent_keys(attention)
    )
    return knows_more and "kwargs" in names and not has_foreign_forward(attention)


@cache
def _parameters(forward: Any) -> list[str]:
    return [*inspect.signature(forward).parameters][1:]


@stored_function
def hand_on(attention: Any, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if OPTION in options or transformers_internals.backend_of(attention.config) != BACKEND:
        return None
    names = _parameters(type(attention).forward) if given else []
    named, untold = dict(zip(names, given, strict=False)) | options, Untold()
    if (offsets := named.get("cu_seqlens")) is not None:
        untold.windows, named["cu_seqlens"] = offsets, torch.stack([offsets[0], offsets[-1]])
    counts = named.get("attention_mask")
    if isinstance(counts, Tensor) and counts.ndim == 2 and counts.dtype == torch.long:
        untold.counts = counts
    if has_latent_keys(attention) and (own_cache := own_cache_among(named)) is not None:
        untold.held = own_cache.held_latents(attention.layer_idx)
    return (), named | {OPTION: untold}


@stored_function
def require_arrival(attention: nn.Module, _: object, options: dict[str, Any], __: object) -> None:
    untold = options.get(OPTION, Untold())
    if not untold.has_arrived and (untold.windows is not None or untold.held is not None):
        raise NotImplementedError(
            f"{type(attention).__name__} does not hand its keyword arguments to the attention back "
            "end, which then misses its windows or its cache's gaps"
        )
