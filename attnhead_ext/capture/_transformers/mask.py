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
    indices: Tensor | None = None  # [batch, heads or 1, queries, count]: all that an indexer chose
    are_windows: bool = False  # the offsets are of parts of pictures, and not of examples
    # Keys after the tokens' own, such as summaries of earlier ones, and then the first query's key.
    added_keys: int = 0
    first_query: int | Tensor | None = None

    def to(self, device: torch.device) -> "Visible":
        return replace(self, **torch_internals.map_only(Tensor, lambda x: x.to(device), vars(self)))


class Mask(Tensor):
    """Stands for eager attention's additive [batch, 1, queries, keys], which every model knows.

    That is built only if a model computes on it.
    """

    visible: Visible
    dense: Callable[[], Tensor]  # boolean, unless the model has added to it
    keys: int  # its last size, which is slow to ask a subclass for

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Apart, because torch 2.11 cannot trace a getter's name.
        if func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            with torch_internals.without_subclass_handlers():
                return args[0].shape
        if func == Tensor.__getitem__ and isinstance(args[0], Mask):  # nor can any trace this one's
            rows = _last_rows(*args)
            return _built(args[0])[args[1]] if rows is None else rows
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
        if name == "cat" and (extended := _with_added_keys(*args, **kwargs)) is not None:
            return extended
        args, kwargs = torch_internals.map_only(Mask, _built, (args, kwargs))
        return func(*args, **kwargs)


def standing_for(visible: Visible, dense: Any, shape: tuple[int, ...], like: Tensor) -> Mask:
    """`like` is a new scalar, which becomes the mask's memory."""
    mask = like.zero_().expand(shape).as_subclass(Mask)
    mask.visible, mask.dense, mask.keys = visible, dense, shape[-1]
    return mask


def _last_rows(mask: Mask, index: Any) -> Mask | None:
    """If the index only leaves out early queries. The others still sit at the last keys."""
    if not isinstance(index, tuple) or len(index) != 4 or any(type(x) is not slice for x in index):
        return None
    (batch, heads, queries, keys), visible = mask.shape, mask.visible
    rows = range(*index[2].indices(queries))
    is_plain = visible.mask is visible.real_keys and visible.offsets is None
    if not is_plain or any(index[at] != slice(None) for at in (0, 1, 3)):
        return None
    if (rows.stop, rows.step) != (queries, 1):
        return None
    shape, like = (
        (batch, heads, len(rows), keys),
        torch.empty((), dtype=mask.dtype, device=mask.device),
    )
    return standing_for(visible, lambda: mask.dense()[index], shape, like)


def _with_added_keys(tensors: Any, dim: int = 0, **others: Any) -> Mask | None:
    """If the model puts columns of its own after a mask's. The tokens keep their places."""
    if others or dim not in (-1, 3) or [*map(type, tensors)] != [Mask, Tensor]:
        return None
    mask, added = tensors
    both, visible = torch.cat([_built(mask), added], 3), mask.visible
    used = mask.keys if visible.kv_lengths is None else visible.kv_lengths.reshape(())
    extended: Mask = both.as_subclass(Mask)
    extended.visible = Visible(
        mask=both,
        first_key=visible.first_key,
        real_keys=visible.real_keys,
        states_padding=visible.states_padding,
        added_keys=visible.added_keys + added.shape[3],
        first_query=used - mask.shape[2] if visible.first_query is None else visible.first_query,
    )
    extended.dense, extended.keys = lambda: both, both.shape[3]
    return extended


def _built(mask: Mask) -> Tensor:
    dense = mask.dense()
    return additive(dense, like=mask) if dense.dtype == torch.bool else dense


def additive(visible: Tensor, like: Tensor) -> Tensor:
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return zero.where(visible.to(like.device), torch.finfo(like.dtype).min)
