"""What a model is for: how examples become its batches, and how its quality is measured."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnhead_ext.capture import IGNORED, most_tokens, predicts_next_token
from attnhead_ext.cli._examples import Examples
from attnhead_ext.cli._quality import Quality
from attnhead_ext.probing import example_losses

Batch = dict[str, Tensor]
_Row = dict[str, list[int]]

PIECE_TOKENS = 256  # a language model loses no text by them, and long ones would fill the memory
_TOKENS_PER_BATCH, _MASKED_SHARE = 1024, 0.15


class Task:
    def __init__(self, model: Any, tokenizer: Any, max_tokens: int | None) -> None:
        if max_tokens is not None and max_tokens < 4:
            raise ValueError(f"--max-tokens is {max_tokens}, and must be at least 4")
        self._tokenizer = tokenizer
        kind, config = type(model).__name__, model.config
        self._padding = config.pad_token_id or 0
        self._masks = kind.endswith("ForMaskedLM")
        single_label = config.problem_type in (None, "single_label_classification")
        classifies = kind.endswith("SequenceClassification") and config.num_labels > 1
        self.classes = dict(config.id2label) if classifies and single_label else None
        if max_tokens is None:
            max_tokens = PIECE_TOKENS if self.classes is None else most_tokens(model, tokenizer)
        self.length = min(max_tokens, most_tokens(model))
        self._can_pad = self.classes is None or config.pad_token_id is not None
        if not (self.classes or self._masks or predicts_next_token(model)):
            raise NotImplementedError(
                f"prune judges language models and single-label classifiers, and this is a {kind}. "
                "In Python, heads.importance takes any loss"
            )
        self.measure = (
            "accuracy" if self.classes else "masked perplexity" if self._masks else "perplexity"
        )

    def batches(self, examples: Examples) -> tuple[list[Batch], int]:
        """Of similar lengths, and how many texts were too long.

        A classifier's are cut short, and others into pieces.
        """
        rows, too_long = (
            self._language_rows(examples) if examples.labels is None else self._labelled(examples)
        )
        rows.sort(key=lambda row: -len(row["input_ids"]))
        batches = []
        while rows:
            count = max(_TOKENS_PER_BATCH // len(rows[0]["input_ids"]), 1) if self._can_pad else 1
            batches.append(self._padded(rows[:count]))
            del rows[:count]
        return batches, too_long

    @torch.no_grad()
    def quality(self, model: Any, batches: Iterable[Batch]) -> Quality:
        found = []
        for batch in batches:
            batch = {name: x.to(model.device) for name, x in batch.items()}
            if self.classes is None:
                sums, counts = example_losses(model, batch)
            else:
                labels = batch.pop("labels")[:, 0]
                sums, counts = model(**batch).logits.argmax(-1) == labels, torch.ones_like(labels)
            found.append(torch.stack([sums.double(), counts.double()]).cpu())
        sums, counts = torch.cat(found, 1)
        return Quality(sums, counts, is_accuracy=self.classes is not None)

    def _labelled(self, examples: Examples) -> tuple[list[_Row], int]:
        whole = self._tokenizer(*examples.texts, verbose=False)
        too_long = sum(len(ids) > self.length for ids in whole.input_ids)
        cut = {"truncation": True, "max_length": self.length}
        encoded = self._tokenizer(*examples.texts, **cut) if too_long else whole
        rows = [
            {name: x[row] for name, x in encoded.items()} | {"labels": [label]}
            for row, label in enumerate(examples.labels or ())
        ]
        return rows, too_long

    def _language_rows(self, examples: Examples) -> tuple[list[_Row], int]:
        tokenizer, generator = self._tokenizer, torch.Generator().manual_seed(0)
        plain, whole = (tokenizer("a", add_special_tokens=x).input_ids for x in (False, True))
        before, after = whole[: whole.index(plain[0])], whole[whole.index(plain[0]) + len(plain) :]
        texts = [" ".join(parts) for parts in zip(*examples.texts, strict=True)]
        size, rows = self.length - len(before + after), []
        encoded = tokenizer(texts, add_special_tokens=False).input_ids
        for ids in encoded:
            for first in range(0, len(ids), size):
                piece = ids[first : first + size]
                inputs = labels = before + piece + after
                if self._masks:
                    order = torch.randperm(len(piece), generator=generator) + len(before)
                    hidden = set(order[: math.ceil(_MASKED_SHARE * len(piece))].tolist())
                    labels = [x if at in hidden else IGNORED for at, x in enumerate(inputs)]
                    inputs = [
                        tokenizer.mask_token_id if at in hidden else x
                        for at, x in enumerate(inputs)
                    ]
                if len(inputs) > 1:
                    rows.append({"input_ids": inputs, "labels": labels})
        if not rows:
            raise ValueError("no example has two tokens or more")
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        return rows, sum(len(ids) > size for ids in encoded)

    def _padded(self, rows: list[_Row]) -> Batch:
        fillers = {"input_ids": self._padding, "labels": IGNORED}
        return {
            name: pad_sequence(
                [torch.tensor(row[name]) for row in rows], True, fillers.get(name, 0)
            )
            for name in rows[0]
        }
