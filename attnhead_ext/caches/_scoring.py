"""Which keys a model needs to read its context again.

A key's score is the largest weight that any query of its group gives it while the context is fed
a second time. The idea is that of KVzip (Kim et al. 2025), here without a prompt.

Scores are then divided by the cube root of their KV head's mean. Without that, heads that spread
their weight lose all their keys, and GPT-2 recalls almost nothing. A square root takes too many
from the heads that retrieve.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.caches._context import Context
from attnhead_ext.capture import AttentionCall
from attnhead_ext.probing import measure

_PIECE = 512  # tokens that are fed again at a time, each time at the positions after the context
_FIRST, _LAST = 4, 16  # tokens that every head keeps


@dataclass
class ScoredContext:
    context: Context
    surprise: Tensor | None  # [batch, tokens], in nats; None if the model predicts no tokens
    full: Any  # our cache, with every token
    # By a layer's place in the cache. One with no heads is in neither.
    calls: dict[int, Any]  # without tensors; None for a latent layer
    scores: dict[int, Tensor]  # [batch, kv heads, tokens]

    @torch.no_grad()
    def cut(
        self,
        keeps: Sequence[float],
        dtype: torch.dtype | None = None,
        spares_pictures: bool = False,
    ) -> Any:
        """A new cache, with one share for each sequence."""
        cache, kept = self.context.new_cache(dtype), self.chosen(keeps, spares_pictures)
        cache.start_after(self.full)
        paged, full = cache.paged, self.full.paged
        for index, call in self.calls.items():
            if call is None:
                cache.layers[index].keep_only(kept[index][:, 0])
                continue
            k, v, _ = full[index].by_position()
            paged[index].fill(replace(call, k=k, v=v), kept[index], self.context.real)
        return cache

    def chosen(self, keeps: Sequence[float], spares_pictures: bool = False) -> dict[int, Tensor]:
        """Each sequence gets its share of the pairs that a full cache would hold."""
        if not self.scores:
            return {}
        real, tokens = self.context.real[:, None], self.context.real.shape[1]
        rank = real.cumsum(2)
        is_fixed = (rank <= _FIRST) | (rank > rank[..., -1:] - _LAST)
        is_fixed = is_fixed | self.context.is_picture[:, None] & spares_pictures
        position, parts = torch.arange(tokens, device=real.device), []
        for index, own in self.scores.items():
            if own.isnan().any():
                raise ValueError(f"layer {index} has NaN among its weights on this context")
            window = getattr(self.calls[index], "model_window", None) or tokens + 1
            is_needed = real & (position > tokens - window)
            own = _against_its_head(own.to(real.device), is_needed & ~is_fixed)
            parts.append(own.masked_fill(is_fixed, torch.inf).where(is_needed, -1))
        scores = torch.cat(parts, 1).flatten(1)
        kept = torch.zeros_like(scores, dtype=torch.bool)
        for own, chosen, keep in zip(scores, kept, keeps, strict=True):
            count = max(round(keep * int((own >= 0).sum())), int(own.isinf().sum()))
            chosen[own.topk(count, sorted=False).indices] = True
        by_layer = kept.unflatten(1, (-1, tokens)).split([x.shape[1] for x in parts], 1)
        return dict(zip(self.scores, by_layer, strict=True))


def _against_its_head(scores: Tensor, counted: Tensor) -> Tensor:
    mean = scores.where(counted, 0).sum(2, keepdim=True) / counted.sum(2, keepdim=True).clamp(min=1)
    return scores / mean.clamp(min=torch.finfo(mean.dtype).tiny).pow(1 / 3)


@torch.no_grad()
def score(context: Context) -> ScoredContext:
    decoder, (batch, tokens), full = context.decoder, context.ids.shape, context.new_cache(None)
    scored = ScoredContext(context, context.read_into(full), full, {}, {})

    def hook(call: AttentionCall) -> None:
        index = decoder.sources.get(call.layer)
        if index is None:
            return
        given: Any = call.activations.arguments  # the back end's, whose heads are still in groups
        key_max, is_latent = measure(call, ["key_max"]).key_max, index in decoder.latent
        assert key_max is not None
        kv_of_head = [0] * key_max.shape[1] if is_latent else given.kv_head_of_each()
        if index not in scored.scores:
            scored.scores[index] = key_max.new_zeros(batch, kv_of_head[-1] + 1, tokens)
            scored.calls[index] = None if is_latent else given.without_tokens()
        for head, kv_head in enumerate(kv_of_head):
            scored.scores[index][:, kv_head].clamp_(min=key_max[:, head, :tokens])

    step = min(context.room, _PIECE)
    for first in range(0, tokens, step):
        context.read_again(slice(first, first + step), full.copy(), hook)
    return scored
