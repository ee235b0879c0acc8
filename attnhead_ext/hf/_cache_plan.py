"""What a cache is to keep, and making one. Importing this does not import transformers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# Makes the table that users see, from a number for each head of each layer.
Tabulate = Callable[[Sequence[Tensor]], Tensor]


class CachePlan(NamedTuple):
    """For one layer."""

    heads: tuple[int, ...]  # the numbers of those that it has
    in_int8: bool
    # The places of the heads whose KV heads keep every token, or None for all. The others keep the
    # first `keep_first`, and the `window` latest.
    whole: Sequence[int] | None = None
    window: int = 0
    keep_first: int = 0


def new_cache(plans: Sequence[CachePlan], tabulate: Tabulate) -> Any:
    from attnhead_ext.hf._cache import HeadCache
    from attnhead_ext.hf._cache_layer import CacheLayer

    return HeadCache([CacheLayer(plan) for plan in plans], tabulate)


def new_dense_cache() -> Any:
    """transformers' own. With no configuration, even sliding layers keep every token."""
    from transformers import DynamicCache

    return DynamicCache()


def name_of_cache_argument(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
