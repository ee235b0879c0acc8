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

from attnhead_ext.caches import _making
from attnhead_ext.caches._context import Context
from attnhead_ext.capture import AttentionCall, new_dense_cache
from attnhead_ext.probing import measure, observe

_PIECE = 512  # tokens that are fed again at a time, each time at the positions after the context
_FIRST, _LAST = 4, 16  # tokens that every head keeps


@dataclass
class ScoredContext:
    context: Context
    surprise: Tensor | None  # [batch, tokens], in nats; None if the model predicts no tokens
    full: Any  # our cache, with every token
    # By a layer's place in the cache. One with no heads is in neither.
    calls: dict[int, Any]  # its latest, without tensors
    scores: dict[int, Tensor]  # [batch, kv heads, tokens]

    @torch.no_grad()
    def cut(self, keeps: Sequence[float], dtype: torch.dtype | None = None) -> Any:
        """A new cache, with one share for each sequence."""
        cache, kept = self.context.new_cache(dtype), self.chosen(keeps)
        for index, call in self.calls.items():
            k, v, _ = self.full.layers[index].by_position()
            cache.layers[index].fill(replace(call, k=k, v=v), kept[index], self.context.real)
        return cache

    def chosen(self, keeps: Sequence[float]) -> dict[int, Tensor]:
        """Each sequence gets its share of the pairs that a full cache would hold."""
        if not self.scores:
            return {}
        real, tokens = self.context.real[:, None], self.context.real.shape[1]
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
    attached, (batch, tokens), dense = context.attached, context.ids.shape, new_dense_cache()
    places = {number: index for index, number in enumerate(_making.cached_layers(attached))}
    scored = ScoredContext(context, context.read_into(dense), context.new_cache(None), {}, {})

    def hook(call: AttentionCall) -> None:
        given: Any = call.activations.arguments  # the back end's, whose heads are still in groups
        index, key_max = places[call.layer], measure(call, ["key_max"]).key_max
        assert key_max is not None
        if index not in scored.scores:
            scored.scores[index] = key_max.new_zeros(*given.k.shape[:2], tokens)
        scored.calls[index], of_groups = given, scored.scores[index]
        for head, kv_head in enumerate(given.kv_head_of_each()):
            of_groups[:, kv_head].clamp_(min=key_max[:, head, :tokens])

    for ids, real in zip(
        *(x.split(min(context.room, _PIECE), 1) for x in (context.ids, context.real)), strict=True
    ):
        observe(attached, context.arguments(ids, torch.cat([context.real, real], 1), dense), hook)
        dense.crop(tokens - dense.get_seq_length())

    dense.layers.clear()  # so each layer's tokens go once they are in pages
    for index, kept in scored.chosen([1] * batch).items():
        call = scored.calls[index]
        scored.full.layers[index].fill(call, kept, context.real)
        scored.calls[index] = replace(call, q=call.q.to("meta"), k=None, v=None)
    return scored
