"""The inputs and masks of torch.nn.MultiheadAttention, checked and brought to our form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext import spec


def batch_first(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor
) -> list[Tensor]:
    """Views of [batch, tokens, features]."""
    named = {"query": query, "key": key, "value": value}
    widths = {"embed_dim": module.embed_dim, "kdim": module.kdim, "vdim": module.vdim}
    for (name, x), width in zip(named.items(), widths.items(), strict=True):
        spec.require_tensor(name, x)
        if x.ndim not in (2, 3):
            raise ValueError(f"{name} has shape {list(x.shape)}, and must have 2 or 3 dimensions")
        spec.require_same_size("dimensions", name, x.ndim, "query", query.ndim)
        spec.require_same_size("features", name, x.shape[-1], *width)
    views = [
        x[None] if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1)
        for x in named.values()
    ]
    for name, x in zip(named, views, strict=True):
        spec.require_same_size("sequences", name, x.shape[0], "query", views[0].shape[0])
    spec.require_same_size("tokens", "value", views[2].shape[1], "key", views[1].shape[1])
    return views


def padding_mask(mask: Tensor, q: Tensor, keys: int, batched: bool) -> Tensor:
    """[batch, 1, 1, keys]"""
    shape = (q.shape[0], keys) if batched else (keys,)
    return _checked("key_padding_mask", mask, [shape], q).reshape(q.shape[0], 1, 1, keys)


def attention_mask(mask: Tensor, q: Tensor, keys: int, kept: Sequence[int], built: int) -> Tensor:
    """[batch or 1, heads or 1, queries, keys]. It may be for the `built` heads or the `kept`."""
    batch, heads, queries, _ = q.shape
    shapes = [(queries, keys), (batch * heads, queries, keys)]
    if built != heads:
        shapes.append((batch * built, queries, keys))
    mask = _checked("attn_mask", mask, shapes, q)
    if mask.ndim == 2:
        return mask[None, None]
    if mask.shape[0] == batch * heads:
        return mask.view(batch, heads, queries, keys)
    return spec.select(mask.view(batch, built, queries, keys), 1, kept)


def with_visible_keys(mask: Tensor | None, count: int) -> Tensor | None:
    """Adds keys at the end, which every query sees."""
    if mask is None or count == 0:
        return mask
    return nn.functional.pad(mask, (0, count), value=mask.dtype == torch.bool)


def on_nested(
    module: Any,
    forward: Callable[..., tuple[Tensor, Tensor | None]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    *rest: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The module's `forward`, by way of padding. TransformerEncoder nests inputs in eval mode."""
    if not (query is key is value and module.batch_first) or key_padding_mask is not None:
        raise ValueError("a nested query needs self-attention, batch_first and no padding")
    sequences = list(query.unbind())
    x, lengths = nn.utils.rnn.pad_sequence(sequences, batch_first=True), list(map(len, sequences))
    tokens = torch.arange(x.shape[1], device=x.device)
    padding = torch.stack([tokens >= length for length in lengths])
    out, weights = forward(x, x, x, padding, *rest, **options)
    rows = [sequence[:length] for sequence, length in zip(out, lengths, strict=True)]
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(rows), weights
    jagged: Any = query.contiguous()  # with its offsets, the result can be added to it
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows), jagged.offsets()), weights


def _checked(name: str, mask: Tensor, shapes: Sequence[tuple[int, ...]], q: Tensor) -> Tensor:
    """In this module's masks True means blocked, and in ours and torch's bias objects attend."""
    blocks = spec.causal_limit(mask) is None
    mask = spec.dense_mask(name, mask, ("query", q))
    if not any(mask.shape == shape for shape in shapes):
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(mask.shape)}, and must have {allowed}")
    return ~mask if blocks and mask.dtype == torch.bool else mask
