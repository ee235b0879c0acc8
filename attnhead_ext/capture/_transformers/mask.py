"""Which keys a transformers model's queries see, and the mask that stands for that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.compat import torch_internals

_READS_NO_ELEMENT = frozenset(
    ["__get__", "__set__", "__len__", "dim", "size", "numel", "stride", "storage_offset"]
)


@dataclass(frozen=True, eq=False)
class Visible:
    """In the terms of `attention`."""

    causal: bool = False
    window: tuple[int, int] | None = None
    mask: Tensor | None = None  # [batch, 1, 1, keys] for padding, or else dense
    kv_lengths: Tensor | None = None  # one number, for a static cache
    offsets: tuple[Tensor, Tensor] | None = None  # of packed queries and keys, over the whole batch
    first_key: int = 0  # its place in the sequence, which a sliding cache moves on
    # With `states_padding`: the model's own attention_mask as [batch, 1, 1, keys], if it has one.
    real_keys: Tensor | None = None
    states_padding: bool = False

    def to(self, device: torch.device) -> "Visible":
        return replace(self, **torch_internals.map_only(Tensor, lambda x: x.to(device), vars(self)))


class Mask(Tensor):
    """Stands for eager attention's additive [batch, 1, queries, keys], which every model knows.

    That is built only if a model computes on it.
    """

    visible: Visible
    dense: Callable[[], Tensor]  # boolean
    keys: int  # its last size, which is slow to ask a subclass for

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Apart, because torch 2.11 cannot trace a getter's name.
        if func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            with torch_internals.without_subclass_handlers():
                return args[0].shape
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__" and func.__self__.__name__ in ("T", "mT", "data"):
            return func(_built(args[0]))
        if args and isinstance(mask := args[0], Mask):
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                raise NotImplementedError("this model edits its mask in place; use eager or sdpa")
            with torch_internals.without_subclass_handlers():
                if name in _READS_NO_ELEMENT:
                    return func(*args, **kwargs)
                if name in ("contiguous", "detach", "to"):
                    like = func(mask.new_empty(()), *args[1:], **kwargs)
                    if like.is_floating_point():
                        return standing_for(mask.visible, mask.dense, mask.shape, like)
        args, kwargs = torch_internals.map_only(Mask, _built, (args, kwargs))
        return func(*args, **kwargs)


def standing_for(visible: Visible, dense: Any, shape: tuple[int, ...], like: Tensor) -> Mask:
    """`like` is a new scalar, which becomes the mask's memory."""
    mask = like.zero_().expand(shape).as_subclass(Mask)
    mask.visible, mask.dense, mask.keys = visible, dense, shape[-1]
    return mask


def _built(mask: Mask) -> Tensor:
    return additive(mask.dense(), like=mask)


def additive(visible: Tensor, like: Tensor) -> Tensor:
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return zero.where(visible.to(like.device), torch.finfo(like.dtype).min)
