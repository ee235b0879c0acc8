"""What a model is given to read, with a label for each of its tokens."""

import base64
import io
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.capture import UNLIMITED, Attachment, text_model
from attnhead_ext.probing import hidden_runs

_MOST_TOKENS = 65535  # a page holds a key's position in two bytes
_MOST_CHARACTERS_PER_TOKEN = 200  # so that a huge text is refused before it is tokenized
_WRITTEN_TOKENS = 40  # of an encoder-decoder's own answer


class Side(NamedTuple):
    """One sequence of tokens. The labels of those that were not added make up the text as typed."""

    labels: list[str]
    added: list[int]  # the places of tokens such as [CLS]
    text: str = ""  # as it was given; none for what the model wrote itself
    image: Tensor | None = None  # uint8 [height, width, 3], as the model sees it
    grid: tuple[int, int] = (0, 0)  # its rows and columns of patches, which are the last tokens

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"image": None if self.image is None else _data_url(self.image)}


class Document(NamedTuple):
    inputs: dict[str, Tensor]
    sides: list[Side]  # an encoder-decoder has two


def of_text(attached: Attachment, tokenizer: Any, text: str, target: str | None = None) -> Document:
    """`target` is a decoder's text. The default is what the model itself writes."""
    model, limit = attached.model, text_model(attached, "view").most_tokens
    if limit == UNLIMITED:  # as with relative positions
        limit = tokenizer.model_max_length
    limit = min(limit, _MOST_TOKENS)
    ids, side = _tokenized("the text", tokenizer, text, limit)
    inputs = {"input_ids": torch.tensor([ids], device=attached.interface.device)}
    if not attached.interface.is_encoder_decoder:
        if target is not None:
            raise ValueError(
                f"a target needs an encoder-decoder, and this is a {attached.family} model"
            )
        return Document(inputs, [side])
    decoded = target or _written(attached, tokenizer, inputs, limit).strip() or text
    ids, second = _tokenized("the target", tokenizer, decoded, limit)
    # A decoder reads its start token, and not its last, so its prediction is of what follows.
    start = model.config.decoder_start_token_id
    count = len(ids) - (len(ids) - 1 in second.added)
    labels = [tokenizer.convert_ids_to_tokens(start), *second.labels[:count]]
    added = [0, *(at + 1 for at in second.added if at < count)]
    inputs["decoder_input_ids"] = inputs["input_ids"].new_tensor([[start, *ids[:count]]])
    return Document(inputs, [side, Side(labels, added, target or "")])


def _written(attached: Attachment, tokenizer: Any, inputs: dict[str, Tensor], limit: int) -> str:
    if not attached.model.can_generate():
        return ""
    greedy = {"num_beams": 1, "do_sample": False, "min_length": 0}
    with hidden_runs(attached):
        tokens = attached.model.generate(
            **inputs, **greedy, max_new_tokens=min(_WRITTEN_TOKENS, limit - 3)
        )
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def of_tokens(tokens: Tensor, is_for_both_sides: bool = False) -> Document:
    """For a model without a tokenizer."""
    names = ("input_ids", "decoder_input_ids")[: 1 + is_for_both_sides]
    side = Side([f" {x}" for x in tokens[0].tolist()], [])
    return Document(dict.fromkeys(names, tokens), [side] * len(names))


def of_image(attached: Attachment, processor: Any, image: Any) -> Document:
    """For a model that cuts an image into square patches."""
    model = attached.model
    patch = getattr(model.config, "patch_size", None)
    if model.main_input_name != "pixel_values" or not isinstance(patch, int):
        raise NotImplementedError(
            f"an image needs a model of patches, such as ViT, and this is a {attached.family} model"
        )
    pixels = processor(images=image, return_tensors="pt").pixel_values
    shown = pixels[0].permute(1, 2, 0)
    if getattr(processor, "do_normalize", False):
        shown = shown * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    rows, columns = (size // patch for size in shown.shape[:2])
    shown = (255 * shown[: rows * patch, : columns * patch]).round().clamp(0, 255).byte()
    labels = [f"patch {row}, {column}" for row in range(rows) for column in range(columns)]
    side = Side(labels, [], image=shown, grid=(rows, columns))
    return Document({"pixel_values": pixels.to(model.device, model.dtype)}, [side])


def with_leading_tokens(side: Side, count: int) -> Side:
    """An image's side, once its model has shown how many tokens it has in all."""
    extra = count - len(side.labels)
    if side.image is None or extra <= 0:
        return side
    labels = ["[CLS]", *(f"[extra {number}]" for number in range(1, extra))]
    return side._replace(labels=labels + side.labels, added=[*range(extra)])


def _tokenized(name: str, tokenizer: Any, text: str, limit: int) -> tuple[list[int], Side]:
    if not isinstance(text, str):
        raise TypeError(f"{name} is a {type(text).__name__}, and must be a string")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * limit:
        raise ValueError(
            f"{name} has {len(text):,} characters, and the model takes {limit:,} tokens"
        )
    text.encode()  # which refuses a lone surrogate more clearly than a tokenizer does
    options = {"return_offsets_mapping": tokenizer.is_fast, "return_special_tokens_mask": True}
    found = tokenizer(text, verbose=False, **options)
    if (count := len(found.input_ids)) > limit:
        raise ValueError(f"{name} has {count:,} tokens, and the model takes {limit:,}")
    added = [at for at, is_added in enumerate(found.special_tokens_mask) if is_added]
    labels = tokenizer.convert_ids_to_tokens(found.input_ids)
    if tokenizer.is_fast:
        # By their places in the text. Where tokens share a character, as an emoji's bytes do, the
        # first has it. What no token covers, such as a space, goes with the next.
        typed, done = [at for at in range(len(labels)) if at not in added], 0
        for at in typed:
            end = len(text) if at == typed[-1] else max(found.offset_mapping[at][1], done)
            labels[at], done = text[done:end], end
    if not labels:
        raise ValueError(f"{name} has no tokens")
    return found.input_ids, Side(labels, added, text)


def _data_url(image: Tensor) -> str:
    from PIL import Image

    Image.fromarray(image.numpy()).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
