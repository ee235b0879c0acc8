"""The arguments that give a model tokens of our choice."""

from typing import Any, Protocol

import torch
from torch import Tensor

from attnhead_ext.capture._attachment import Attachment
from attnhead_ext.capture._inputs import Arguments, device_of
from attnhead_ext.capture._torch.discovery import TokenUse
from attnhead_ext.capture._transformers.interface import TransformersInterface

UNLIMITED = 2**31


class TextModel(Protocol):
    model: Any  # the attached one, or one inside it
    vocabulary: int
    most_tokens: int
    known_to_take: int  # as many tokens as this, if `most_tokens` may be too high
    batch: int | None  # the only size that it takes, if any

    def start_token(self) -> int | None: ...

    def arguments(self, tokens: Tensor) -> Arguments:
        """`tokens` is [batch, tokens]. An encoder-decoder gets them on both sides."""


def text_model(attached: Attachment, task: str) -> TextModel:
    model, inner = attached.model, attached.models.outermost
    if isinstance(attached.interface, TransformersInterface):
        if model.main_input_name == "input_ids":
            tower = getattr(model, "text_model", None)  # as in CLIP, which needs a picture too
            is_pair = tower in attached.models.parts and hasattr(model, "vision_model")
            if is_pair and not model.can_generate() and hasattr(model, "get_text_features"):
                return _OfTransformers(tower)
            return _OfTransformers(model)
        raise NotImplementedError(
            f"{task} needs a model that reads tokens, which the {attached.family} family does not"
        )
    is_all = len(inner) == 1 and len(attached.models.layers) == len(attached.sites)
    if is_all and attached.may_run_inner_model and inner[0].main_input_name == "input_ids":
        return _OfTransformers(inner[0])
    if attached.example is not None and attached.token_use is not None:
        return _LikeExample(model, attached.example, attached.token_use)
    raise NotImplementedError(
        f"{task} needs a model that reads tokens, and attach has not seen this {attached.family} "
        "look an example's tokens up in an embedding. A pickle keeps no example, so after "
        "opening one call attach(model, example) again"
    )


class _OfTransformers:
    batch: int | None = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.vocabulary: int = model.config.get_text_config().vocab_size
        self.most_tokens = self.known_to_take = most_tokens(model)

    def start_token(self) -> int | None:
        config = self.model.config.get_text_config()
        known = [getattr(config, f"{x}_token_id", None) for x in ("bos", "cls", "decoder_start")]
        if known == [None] * 3:  # only BERT's tokenizer knows its [CLS]
            known = [getattr(own_tokenizer(self.model), "cls_token_id", None)]
        return next((x for x in known if x is not None and 0 <= x < self.vocabulary), None)

    def arguments(self, tokens: Tensor) -> Arguments:
        tokens = tokens.to(device_of(self.model))
        named = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.model.config.is_encoder_decoder:
            named["decoder_input_ids"] = tokens
        return Arguments((), named)


class _LikeExample:
    """Our tokens take the place of the example's. Its masks and targets are cut to their length."""

    def __init__(self, model: Any, example: Arguments, use: TokenUse) -> None:
        self.model, self._example, self._use = model, example, use
        tensors = example.tensors()
        self._shapes = [tensors[at].shape for at in sorted(use.inputs)]
        if any(len(shape) != 2 for shape in self._shapes):
            raise NotImplementedError("the example's tokens must be [batch, tokens] for a scan")
        self._lengths = {shape[use.dim] for shape in self._shapes}
        self.vocabulary, self.known_to_take = use.vocabulary, min(self._lengths)
        self.most_tokens, self.batch = use.positions or UNLIMITED, None
        if any(x.ndim and at not in use.inputs for at, x in enumerate(tensors)):
            self.most_tokens, self.batch = self.known_to_take, self._shapes[0][1 - use.dim]

    def start_token(self) -> None:
        return None

    def arguments(self, tokens: Tensor) -> Arguments:
        count, device, dim = tokens.shape[1], device_of(self.model), self._use.dim
        places = iter(range(len(self._example.tensors())))

        def changed(x: Tensor) -> Tensor:
            if next(places) in self._use.inputs:
                x = tokens.movedim(1, dim).to(x.dtype)
            elif x.shape in self._shapes:
                x = x.narrow(dim, 0, count)
            else:
                x = x[tuple(slice(count if size in self._lengths else size) for size in x.shape)]
            return x.to(device).contiguous()

        return self._example.with_tensors(changed)


def most_tokens(model: Any, tokenizer: Any = None) -> int:
    """Of a transformers model. Some tables of positions start after the padding token's row.

    A model with relative positions has no limit, unless its `tokenizer` states one.
    """
    stated = UNLIMITED if tokenizer is None else min(tokenizer.model_max_length, UNLIMITED)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or stated
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    return int(limit if skipped is None else limit - skipped - 1)


def own_tokenizer(model: Any, is_expected: bool = False) -> Any:
    """The one that lies where the model came from, or None."""
    from transformers import AutoTokenizer

    if not model.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        if is_expected:
            raise
        return None
    # Without its files, transformers makes up one that has nothing but special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
