"""The tokens that are to be compressed, and running the model on them or after them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext.caches import _making, _pictures
from attnhead_ext.caches._decoder import Decoder
from attnhead_ext.capture import (
    Arguments,
    Attachment,
    Hook,
    Inputs,
    are_placeholders,
    in_this_thread,
    most_tokens,
    name_of_cache_argument,
)
from attnhead_ext.probing import observe
from attnhead_ext.spec import checked_integers, require_shape, require_tensor

_LOGITS_PER_STEP = 1 << 22
_OURS_TO_GIVE = {"position_ids", "inputs_embeds", "labels", "use_cache", "cache", "past_key_values"}


class Context:
    def __init__(self, attached: Attachment, inputs: Inputs) -> None:
        self.attached, self.decoder = attached, Decoder(attached)
        self._model = attached.models.outermost[0]
        self.ids, self.real, self._others = _tokens_of(attached, inputs)
        self.is_picture = are_placeholders(self._model.config, self.ids) & bool(self._others)
        if self._others and not self.is_picture.any():
            raise ValueError(
                f"context has {', '.join(self._others)}, and no token that stands for a picture"
            )
        self._embedded: Tensor | None = None  # [batch, tokens, d_model], with its pictures
        self._shifts: Tensor | None = None  # see HeadCache.position_shifts
        longest, limit = int(self.real.sum(1).max()), most_tokens(attached.model)
        self.room = limit - longest  # positions that are left after it
        if self.room < 1:
            raise ValueError(
                f"context has {longest} tokens, and compress needs room after them among the "
                f"model's {limit} positions"
            )

    def new_cache(self, dtype: torch.dtype | None) -> Any:
        return _making.cache(self.attached, dtype=dtype)

    def arguments(self, ids: Tensor, real: Tensor, cache: Any) -> Arguments:
        """`real` covers the cached tokens too. Positions are those that generate gives."""
        named = {"input_ids": ids, "attention_mask": real.long(), "use_cache": True}
        positions = (real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if self._shifts is not None:
            shifts = self._shifts.repeat_interleave(len(ids) // len(self._shifts), 0)
            named["position_ids"] = positions + shifts.to(positions)
        elif self._takes_positions() and not self._shifts_positions():
            named["position_ids"] = positions
        return Arguments((), named | {name_of_cache_argument(self._model): cache})

    def read_again(self, tokens: slice, cache: Any, hook: Hook) -> None:
        """Feeds these tokens once more, after the context. A picture's get their own features."""

        def with_pictures(_: object, given: Any, options: dict[str, Any]) -> Any:
            assert self._embedded is not None
            return given, options | {"inputs_embeds": self._embedded[:, tokens]}

        real = torch.cat([self.real, self.real[:, tokens]], 1)
        with nullcontext() if self._embedded is None else self._before_decoder(with_pictures):
            observe(self.attached, self.arguments(self.ids[:, tokens], real, cache), hook)

    @torch.no_grad()
    def read_into(self, cache: Any) -> Tensor | None:
        """Returns how much each token surprised the model, or None if it predicts no tokens."""
        hidden: list[Tensor] = []

        def note_outputs(_: object, __: object, outputs: Any) -> None:
            hidden.append(outputs[0])
            if self._shifts_positions():
                shifts = self._model.base_model.rope_deltas
                self._shifts = shifts if self._others else self.ids[:, :1] * 0

        def note_embedded(_: object, __: object, options: dict[str, Any]) -> None:
            self._embedded = options["inputs_embeds"].clone()

        arguments = self.arguments(self.ids, self.real, cache)
        with (
            self.decoder.model.register_forward_hook(in_this_thread(note_outputs)),
            self._before_decoder(note_embedded) if self._others else nullcontext(),
        ):
            observe(self.attached, Arguments((), arguments.named | self._others), None)
        pictures = {x: y for x, y in self._others.items() if not x.endswith("token_type_ids")}
        cache.pictures, cache.position_shifts = _pictures.fingerprints(pictures), self._shifts
        head = self._model.get_output_embeddings()
        if head is None or not hidden or self.ids.shape[1] < 2:
            return None
        step = max(_LOGITS_PER_STEP // self._model.config.get_text_config().vocab_size, 1)
        states, following = hidden[0][:, :-1].flatten(0, 1), self.ids[:, 1:].flatten().long()
        # A small result kept from each step would split the freed logits, and the heap would grow.
        surprise = following.new_empty(len(following), dtype=torch.float32)
        for x, ids, own in zip(
            *(x.split(step) for x in (states, following, surprise)), strict=True
        ):
            logits = head(x).float()
            own.copy_(logits.gather(1, ids.to(logits.device)[:, None])[:, 0].neg_())
            own += logits.logsumexp(1).to(own.device)
            del logits
        return pad(surprise.view(len(self.ids), -1), (1, 0))

    def _takes_positions(self) -> bool:
        return "position_ids" in inspect.signature(self._model.forward).parameters

    def _shifts_positions(self) -> bool:
        return hasattr(self._model.base_model, "rope_deltas")

    def _before_decoder(self, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return self.decoder.model.register_forward_pre_hook(in_this_thread(hook), with_kwargs=True)


def _tokens_of(attached: Attachment, context: Inputs) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Their ids and which are no padding, both [batch, tokens], and the arguments for pictures."""
    if isinstance(context, str):
        raise TypeError('context is text: pass tokenizer(text, return_tensors="pt")')
    given: Mapping[str, Any] = attached.interface.on_device(context)
    named = {name: x for name, x in given.items() if x is not None}
    others = {x: y for x, y in named.items() if x not in ("input_ids", "attention_mask")}
    has_pictures = attached.interface.has_pictures_in_text(Arguments((), named))
    if not has_pictures:  # a processor gives these for a text alone too
        others = {x: y for x, y in others.items() if x != "mm_token_type_ids" or y.any()}
    if "input_ids" not in named or (others and not has_pictures) or others.keys() & _OURS_TO_GIVE:
        raise ValueError(
            f"context has {', '.join(named) or 'nothing'}, and must have input_ids, maybe with an "
            "attention_mask and pictures"
        )
    ids = checked_integers("input_ids", named["input_ids"], named["input_ids"])
    if ids.ndim != 2 or ids.numel() == 0:
        raise ValueError(f"input_ids has shape {list(ids.shape)}, and must be [batch, tokens]")
    real = named.get("attention_mask", torch.ones_like(ids))
    require_tensor("attention_mask", real)
    require_shape("attention_mask", real, "that of input_ids", ids.shape)
    return ids, real.bool(), others
