"""The tokens that are to be compressed, and running the model on them or after them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from attnhead_ext.caches import _making
from attnhead_ext.capture import (
    Arguments,
    Attachment,
    Inputs,
    in_this_thread,
    most_tokens,
    name_of_cache_argument,
)
from attnhead_ext.probing import observe
from attnhead_ext.spec import checked_integers, require_shape, require_tensor

_LOGITS_PER_STEP = 1 << 23


class Context:
    def __init__(self, attached: Attachment, inputs: Inputs) -> None:
        _making.cached_layers(attached)
        self.attached, self._model = attached, attached.models.outermost[0]
        self.ids, self.real = _tokens_of(attached, inputs)
        longest, limit = int(self.real.sum(1).max()), most_tokens(attached.model)
        self.room = limit - longest  # positions that are left after it
        if self.room < 1:
            raise ValueError(
                f"context has {longest} tokens, and compress needs room after them among the "
                f"model's {limit} positions"
            )

    def new_cache(self, dtype: torch.dtype | None) -> Any:
        """It has seen the context, and its layers have yet to be filled."""
        cache = _making.cache(self.attached, dtype=dtype)
        cache.start_after(self.ids)
        return cache

    def arguments(self, ids: Tensor, real: Tensor, cache: Any) -> Arguments:
        """`real` covers the cached tokens too. Padding takes no positions, as in generate."""
        named = {"input_ids": ids, "attention_mask": real.long(), "use_cache": True}
        if not self.real.all():
            named["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return Arguments((), named | {name_of_cache_argument(self._model): cache})

    def read_into(self, cache: Any) -> Tensor | None:
        """Returns how much each token surprised the model, or None if it predicts no tokens."""
        hidden: list[Tensor] = []
        note = in_this_thread(lambda _, __, outputs: hidden.append(outputs[0]))
        with self._model.base_model.register_forward_hook(note):
            observe(self.attached, self.arguments(self.ids, self.real, cache), lambda _: None)
        head = self._model.get_output_embeddings()
        if head is None or not hidden or self.ids.shape[1] < 2:
            return None
        step = max(_LOGITS_PER_STEP // self._model.config.get_text_config().vocab_size, 1)
        states, following = hidden[0][:, :-1].flatten(0, 1), self.ids[:, 1:].flatten().long()
        parts = [
            cross_entropy(logits := head(x).float(), ids.to(logits.device), reduction="none")
            for x, ids in zip(states.split(step), following.split(step), strict=True)
        ]
        return pad(torch.cat(parts).view(len(self.ids), -1), (1, 0)).to(self.ids.device)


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
