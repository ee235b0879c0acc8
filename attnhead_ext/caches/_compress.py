"""Keeping the keys that a model needs to read its context again.

A key's score is the largest weight that any query of its group gives it while the context is fed
a second time. The idea is that of KVzip (Kim et al. 2025), here without a prompt.

Scores are then divided by the cube root of their KV head's mean. Without that, heads that spread
their weight lose all their keys, and GPT-2 recalls almost nothing. A square root takes too many
from the heads that retrieve.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.caches import _making
from attnhead_ext.capture import (
    Arguments,
    Attachment,
    AttentionCall,
    Inputs,
    most_tokens,
    name_of_cache_argument,
    new_dense_cache,
    preserved,
)
from attnhead_ext.probing import measure, observe
from attnhead_ext.spec import checked_integers, require_number, require_shape, require_tensor

_PIECE = 512  # tokens that are fed again at a time, each time at the positions after the context
_FIRST, _LAST = 4, 16  # tokens that every head keeps


def compress(attached: Attachment, context: Inputs, keep: float, dtype: torch.dtype | None) -> Any:
    require_number("keep", keep)
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}, and must be above 0 and at most 1")
    cache = _making.cache(attached, dtype=dtype)
    with preserved(attached.model):
        return score(attached, context).fill(cache, keep)


@dataclass
class ScoredContext:
    real: Tensor  # bool [batch, tokens]; False for padding
    # By a layer's place in the cache. One with no heads is in neither.
    calls: dict[int, Any]  # its latest, whose K and V start with the context's
    scores: dict[int, Tensor]  # [batch, kv heads, tokens]

    @torch.no_grad()
    def fill(self, cache: Any, keep: float) -> Any:
        kept = self._chosen(keep) if self.scores else {}
        for index, layer in enumerate(cache.layers):
            if index in kept:
                call = self.calls[index]
                layer.fill(call, kept[index].to(call.k.device), self.real)
            else:
                layer.seen = self.real.shape[1]
        return cache

    def _chosen(self, keep: float) -> dict[int, Tensor]:
        """Each sequence gets its own share, of the pairs that a full cache would hold."""
        real, tokens = self.real[:, None], self.real.shape[1]
        rank = real.cumsum(2)
        is_fixed = (rank <= _FIRST) | (rank > rank[..., -1:] - _LAST)
        position, parts = torch.arange(tokens, device=real.device), []
        for index, own in self.scores.items():
            if own.isnan().any():
                raise ValueError(f"layer {index} has NaN among its weights on this context")
            window = self.calls[index].model_window or tokens + 1
            is_needed = real & (position > tokens - window)
            own = _against_its_head(own.to(real.device), is_needed & ~is_fixed)
            parts.append(own.masked_fill(is_fixed, torch.inf).where(is_needed, -1))
        scores = torch.cat(parts, 1).flatten(1)
        kept = torch.zeros_like(scores, dtype=torch.bool)
        for own, chosen in zip(scores, kept, strict=True):
            count = max(round(keep * int((own >= 0).sum())), int(own.isinf().sum()))
            chosen[own.topk(count, sorted=False).indices] = True
        by_layer = kept.unflatten(1, (-1, tokens)).split([x.shape[1] for x in parts], 1)
        return dict(zip(self.scores, by_layer, strict=True))


def _against_its_head(scores: Tensor, counted: Tensor) -> Tensor:
    mean = scores.where(counted, 0).sum(2, keepdim=True) / counted.sum(2, keepdim=True).clamp(min=1)
    return scores / mean.clamp(min=torch.finfo(mean.dtype).tiny).pow(1 / 3)


def score(attached: Attachment, context: Inputs) -> ScoredContext:
    model: Any = attached.model
    places = {number: index for index, number in enumerate(_making.cached_layers(attached))}
    ids, real = _tokens_of(attached, context)
    tokens, lengths = ids.shape[1], real.sum(1, keepdim=True)
    room = most_tokens(model) - int(lengths.max())
    if room < 1:
        raise ValueError(
            f"context has {int(lengths.max())} tokens, and compress needs room after them among "
            f"the model's {most_tokens(model)} positions"
        )
    dense, scored = new_dense_cache(), ScoredContext(real, {}, {})
    fixed = {name_of_cache_argument(attached.models.outermost[0]): dense, "use_cache": True}

    def arguments(piece: slice, earlier: Tensor) -> Arguments:
        """Padding takes no positions, as in generate."""
        mask = torch.cat([earlier, real[:, piece]], 1)
        named = {"input_ids": ids[:, piece], "attention_mask": mask.long()}
        if not real.all():
            named["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, earlier.shape[1] :]
        return Arguments((), named | fixed)

    def hook(call: AttentionCall) -> None:
        given: Any = call.activations.arguments  # the back end's, whose heads are still in groups
        index, key_max = places[call.layer], measure(call, ["key_max"]).key_max
        assert key_max is not None
        if index not in scored.scores:
            scored.scores[index] = key_max.new_zeros(*given.k.shape[:2], tokens)
        scored.calls[index], of_groups = given, scored.scores[index]
        for head, kv_head in enumerate(given.kv_head_of_each()):
            of_groups[:, kv_head].clamp_(min=key_max[:, head, :tokens])

    observe(attached, arguments(slice(tokens), real[:, :0]), lambda *_: None)
    size = min(room, _PIECE)
    for start in range(0, tokens, size):
        observe(attached, arguments(slice(start, start + size), real), hook)
        dense.crop(tokens - dense.get_seq_length())
    return scored


def _tokens_of(attached: Attachment, context: Inputs) -> tuple[Tensor, Tensor]:
    """Their ids, and which are no padding. Both are [batch, tokens]."""
    if isinstance(context, str):
        raise TypeError('context is text: pass tokenizer(text, return_tensors="pt")')
    given: Mapping[str, Any] = attached.interface.on_device(context)
    named = {name: x for name, x in given.items() if x is not None}
    if "input_ids" not in named or named.keys() - {"input_ids", "attention_mask"}:
        raise ValueError(
            f"context has {', '.join(named) or 'nothing'}, and must have input_ids, maybe with an "
            "attention_mask"
        )
    ids = checked_integers("input_ids", named["input_ids"], named["input_ids"])
    if ids.ndim != 2 or ids.numel() == 0:
        raise ValueError(f"input_ids has shape {list(ids.shape)}, and must be [batch, tokens]")
    real = named.get("attention_mask", torch.ones_like(ids))
    require_tensor("attention_mask", real)
    require_shape("attention_mask", real, "that of input_ids", ids.shape)
    return ids, real.bool()
