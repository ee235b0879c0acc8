"""What the page is told of a reading, as JSON."""

import base64
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import autograd
from attnhead_ext.capture import Attachment, could_be_on_hub
from attnhead_ext.probing import Scores, grid_of, json_rows
from attnhead_ext.viewer._documents import Document
from attnhead_ext.viewer._reading import Reading

_PREDICTIONS = 6
_MOST_KEPT, _FEWEST_KEPT = 16, 8  # of each row's weights, in a file
_MOST_ROWS_IN_FULL = 300_000  # of all heads, up to which that file keeps the most
_MOST_WHOLE_WEIGHTS = 100_000_000  # in base64, half of the longest text that a browser can hold

_MEANINGS = {
    "induction": "Where random text repeats, how much the head looks at the word that came next "
    "the first time. Such heads let a model copy.",
    "previous_token": "How much the head looks at the word just before, on random text.",
    "duplicate_token": "Where random text repeats, how much the head looks at the same word's "
    "first place.",
    "first_token": "How much the head looks at the very first token, where many rest when they "
    "have nothing to do.",
    "entropy": "How widely the head spreads its weight, in nats: 0 is all on one token, and each "
    "0.7 more is twice as many.",
}


def title_of(attached: Attachment) -> str:
    """A folder's own name, since its path is nobody else's business."""
    name = getattr(attached.model, "name_or_path", "")
    if not name:
        return attached.family
    is_on_hub = could_be_on_hub(name) and not Path(name).exists()
    return name if is_on_hub else Path(name).resolve().name


def scores_on_input(reading: Reading) -> Scores:
    """For a model that cannot be scanned."""
    found: dict[str, dict[int, Tensor]] = {"entropy": {}, "first_token": {}}
    for index, (problem, _, _) in reading.layers.items():
        first = problem.q.new_zeros(problem.q.shape[:-1], dtype=torch.long)
        stats: Any = autograd.statistics(problem, ("entropy", "target_mass"), first)
        found["entropy"][index], found["first_token"][index] = (
            x[0].mean(1) for x in (stats.entropy, stats.target_mass)
        )
    grids = {name: grid_of(reading.attached.layers, x) for name, x in found.items()}
    return Scores(grids, {"description": "Means over the queries of this input."})


def describe(reading: Reading, document: Document, scores: Scores) -> dict[str, Any]:
    values = {f"{row['layer']}.{row['head']}": row for row in json_rows(scores)}
    layers = []
    for index, layer in enumerate(reading.attached.layers):
        stored = reading.layers.get(index)
        sides = None if stored is None else [stored.query_side, stored.key_side]
        layers.append(
            {"kind": layer.kind, "built": layer.built, "heads": layer.heads, "sides": sides}
        )
    return {
        "title": title_of(reading.attached),
        "sides": [side.as_json() for side in reading.sides],
        "layers": layers,
        "recipe": scores.recipe["description"],
        "scores": {
            name: {
                "meaning": _MEANINGS[name],
                "values": {head: row.get(name) for head, row in values.items()},
            }
            for name in scores
        },
    }


def chances(reading: Reading, document: Document, tokenizer: Any) -> tuple[str, Tensor] | None:
    """What the model predicts, and the chance of each answer."""
    model, logits = reading.attached.model, reading.logits
    kind = type(model).__name__
    if logits is None:
        return None
    if model.can_generate():
        return "The next token", logits[-1].float().softmax(0)
    if kind.endswith(("SequenceClassification", "ImageClassification")) and logits.shape[1] > 1:
        has_several = model.config.problem_type == "multi_label_classification"
        return "The class", logits[0].float().sigmoid() if has_several else logits[
            0
        ].float().softmax(0)
    ids = document.inputs["input_ids"][0].tolist() if tokenizer is not None else []
    if kind.endswith("MaskedLM") and ids and tokenizer.mask_token_id in ids:
        return f"The first {tokenizer.mask_token}", logits[
            ids.index(tokenizer.mask_token_id)
        ].float().softmax(0)
    return None


def predictions(
    model: Any, tokenizer: Any, now: tuple[str, Tensor] | None, usual: tuple[str, Tensor] | None
) -> dict[str, Any] | None:
    """The likeliest answers now, and those with every head on."""
    if now is None or usual is None:
        return None
    what, (own, before) = now[0], (x.nan_to_num(0) for x in (now[1], usual[1]))
    best = {
        x
        for chance in (own, before)
        for x in chance.topk(min(_PREDICTIONS, len(own))).indices.tolist()
    }

    def label(answer: int) -> str:
        if what == "The class":
            return str(model.config.id2label[answer])
        if tokenizer is None:
            return str(answer)
        text: str = tokenizer.decode([answer])
        return (
            text if text and "\ufffd" not in text else str(tokenizer.convert_ids_to_tokens(answer))
        )

    rows = [
        [label(x), float(own[x]), float(before[x])] for x in sorted(best, key=lambda x: -own[x])
    ]
    return {"what": what, "rows": rows}


def largest_weights(reading: Reading) -> dict[str, dict[str, str]]:
    """For a file: by head, each row's largest weights, their keys, and the sum of its others."""
    heads = {
        f"{index}.{head}": layer.problem
        for index, layer in reading.layers.items()
        for head in reading.attached.layers[index].heads
    }
    rows = sum(problem.q.shape[2] for problem in heads.values())
    count, found = _MOST_KEPT if rows <= _MOST_ROWS_IN_FULL else _FEWEST_KEPT, {}
    for name, problem in heads.items():
        weights, keys, rest = reading.largest(name, min(count, problem.keys))
        low_first = torch.stack([keys % 256, keys // 256], -1)
        found[name] = {
            "weights": _levels(weights),
            "keys": _bytes(low_first),
            "rest": _levels(rest),
        }
    return found


def whole_rows(reading: Reading) -> dict[str, Any]:
    """For a file: the rows that chose the model's own tokens, or else the last after a picture.

    A picture's weights are many and small, so the largest alone would make no map.
    """
    side, last = reading.sides[-1], len(reading.sides[-1].labels) - 1
    if side.written is None and not side.boxes:
        return {"first": last + 1, "heads": {}}
    queries = range(last if side.written is None else side.written - 1, last + 1)
    layers = {at: x for at, x in reading.layers.items() if x.query_side == len(reading.sides) - 1}
    count = len(queries) * sum(x.problem.q.shape[1] * x.problem.keys for x in layers.values())
    if count > _MOST_WHOLE_WEIGHTS:
        raise ValueError(
            f"a page would hold {count:,} weights for the generated tokens, and takes "
            f"{_MOST_WHOLE_WEIGHTS:,}. Generate fewer, or use attnhead view"
        )
    heads = {
        f"{index}.{head}": _bytes(
            rows.nan_to_num(0).bfloat16().cpu().contiguous().view(torch.uint8)
        )
        for index, layer in layers.items()
        for head, rows in zip(
            reading.attached.layers[index].heads, reading.rows(layer, queries), strict=True
        )
    }
    return {"first": queries.start, "heads": heads}


def _levels(weights: Tensor) -> str:
    """A byte for each one's square root, which keeps small ones apart. It errs by under 0.004."""
    return _bytes((255 * weights.nan_to_num(0).clamp(0, 1).sqrt()).round())


def _bytes(numbers: Tensor) -> str:
    return base64.b64encode(numbers.to(torch.uint8).numpy().tobytes()).decode()
