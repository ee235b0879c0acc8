"""A sequence of tokens as the page shows it, and the label of each."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_MOST_CHARACTERS_PER_TOKEN = 200  # so that a huge text is refused before it is tokenized
_WORD_START = "▁"  # SentencePiece's mark, which may be a token by itself


class Side(NamedTuple):
    """The labels of the tokens that were not added make up the text as typed."""

    labels: list[str]
    added: list[int]  # the places of tokens such as [CLS]
    text: str = ""  # as it was given; none for what the model wrote itself
    image: Tensor | None = None  # uint8 [height, width, 3]
    grid: tuple[int, int] = (0, 0)  # its rows and columns of patches, which are the last tokens
    # For a picture in a text, by place: [left, top, right, bottom], as shares of its sides.
    boxes: Mapping[int, list[float]] = {}
    names: Mapping[int, str] = {}  # by place, of the tokens that their labels do not show
    written: int | None = None  # the place of the first token that the model wrote
    is_cut: bool = False  # the model had not finished

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"image": None if self.image is None else _data_url(self.image)}


def _data_url(image: Tensor) -> str:
    from PIL import Image

    Image.fromarray(image.numpy()).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def require_text(name: str, text: str, limit: int) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} is a {type(text).__name__}, and must be a string")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * limit:
        raise ValueError(
            f"{name} has {len(text):,} characters, and the model takes {limit:,} tokens"
        )
    text.encode()  # which refuses a lone surrogate more clearly than a tokenizer does


def require_few_tokens(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{name} has {count:,} tokens, and the model takes {limit:,}")
    if not count:
        raise ValueError(f"{name} has no tokens")


def tokenized(
    tokenizer: Any, texts: Sequence[str], limit: int, is_target: bool = False
) -> tuple[Any, Side]:
    """One text, or a pair of sentences. A translation's target may have a vocabulary of its own."""
    name = "the target" if is_target else "the text"
    for text in texts:
        require_text(name, text, limit)
    options = {"return_offsets_mapping": tokenizer.is_fast, "return_special_tokens_mask": True}
    if is_target:
        found = tokenizer(text_target=texts[0], verbose=False, **options)
    else:
        found = tokenizer(*texts, verbose=False, **options)
    require_few_tokens(name, len(found.input_ids), limit)
    added = [at for at, is_added in enumerate(found.special_tokens_mask) if is_added]
    tokens = tokenizer.convert_ids_to_tokens(found.input_ids)
    names = {at: x for at, x in enumerate(tokens) if x in (_WORD_START, tokenizer.unk_token)}
    labels = list(tokens)
    for number, text in enumerate(texts if tokenizer.is_fast else ()):
        # By their places in the text. Where tokens share a character, as an emoji's bytes do, the
        # first has it. What no token covers, such as a space, goes with the next.
        typed, done = (
            [at for at, x in enumerate(found.sequence_ids()) if x == number and at not in added],
            0,
        )
        for at in typed:
            end = max(found.offset_mapping[at][1], done)
            if tokens[at] == _WORD_START:  # its offsets may be those of the next character
                end -= len(text[done:end].lstrip())
            end = len(text) if at == typed[-1] else end
            labels[at], done = text[done:end], end
    names = {at: x for at, x in names.items() if at not in added and labels[at].strip() != x}
    return found, Side(labels, added, texts[0], names=names)


def decoded(tokenizer: Any, ids: list[int], before: Sequence[int] = ()) -> Side:
    """For tokens that nobody typed. The first may have a space because of those `before`."""
    tokens = tokenizer.convert_ids_to_tokens(ids)
    labels = list(tokens)
    special = {at for at, x in tokenizer.added_tokens_decoder.items() if x.special}
    added = [at for at, x in enumerate(ids) if x in special]
    if tokenizer.is_fast:
        from tokenizers.decoders import DecodeStream

        stream, first = DecodeStream(skip_special_tokens=True), None
        for token in before:
            stream.step(tokenizer.backend_tokenizer, token)
        for at in (x for x in range(len(ids)) if ids[x] not in special):
            # A character's bytes give nothing until the last. The first of them gets it.
            labels[at], first = "", at if first is None else first
            if (text := stream.step(tokenizer.backend_tokenizer, ids[at])) is not None:
                labels[first], first = text, None
    return Side(labels, added, names={at: x for at, x in enumerate(tokens) if x == _WORD_START})


def with_written(side: Side, written: Side, is_cut: bool) -> Side:
    first = len(side.labels)
    return side._replace(
        labels=side.labels + written.labels,
        added=side.added + [first + at for at in written.added],
        names={**side.names, **{first + at: x for at, x in written.names.items()}},
        written=first,
        is_cut=is_cut,
    )


def with_leading_tokens(side: Side, count: int) -> Side:
    """An image's side, once its model has shown how many tokens it has in all."""
    extra = count - len(side.labels)
    if side.grid == (0, 0) or extra <= 0:
        return side
    labels = ["[CLS]", *(f"[extra {number}]" for number in range(1, extra))]
    return side._replace(labels=labels + side.labels, added=[*range(extra)])
