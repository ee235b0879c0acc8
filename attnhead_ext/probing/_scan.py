"""Scores that find known kinds of heads, on random tokens that repeat (Olsson et al. 2022)."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.capture import Attachment, AttentionCall, TextModel, names_of, text_model
from attnhead_ext.probing._measure import measure
from attnhead_ext.probing._session import observe
from attnhead_ext.probing._tables import Scores, grid_of
from attnhead_ext.spec import require_sizes

_LENGTH, _SHORTEST, _TOKEN_RANGE = 50, 3, (1000, 10000)


def scan(
    attached: Attachment, sequences: int, length: int | None, seed: int, start_token: int | None
) -> Scores:
    model = text_model(attached, "scan")
    tokens, recipe = repeated_tokens(model, sequences, length, seed, start_token)
    try:
        return _scores(attached, model, tokens, recipe)
    except (RuntimeError, AssertionError, IndexError, ValueError):
        # Models refuse too many tokens in many ways, and not all of them show their limit.
        shorter = (model.known_to_take - (start_token is not None)) // 2
        if length is not None or not _SHORTEST <= shorter < recipe["length"]:
            raise
    return _scores(attached, model, *repeated_tokens(model, sequences, shorter, seed, start_token))


def _scores(
    attached: Attachment, model: TextModel, tokens: Tensor, recipe: dict[str, Any]
) -> Scores:
    length, position = recipe["length"], torch.arange(tokens.shape[1])
    repeat, later = slice(-length, None), slice(1, None)
    # Each score's key for every query, and the queries that it is the mean over.
    targets = {
        "induction": (position - length + 1, repeat),
        "previous_token": (position - 1, later),
        "duplicate_token": (position - length, repeat),
        "first_token": (position * 0, later),
    }
    # For each layer, [sequences, heads] from every batch and depth.
    found: dict[str, dict[int, list[Tensor]]] = {name: {} for name in (*targets, "entropy")}
    size = model.batch or len(tokens)

    def hook(wanted: int, call: AttentionCall) -> None:
        layout, count = call.layout, tokens.shape[1]
        keys = layout.used_keys() - layout.added_keys
        if (layout.batch, layout.query_count, keys) != (size, count, count):
            return  # its queries or keys are not our tokens
        queries = layout.queries().certain()
        if not queries.real.all():
            raise NotImplementedError("scan needs an example without padding: call attach with one")
        means = {}
        for name, (of_each, rows) in targets.items():
            of_each = of_each.to(queries.real.device).expand(size, -1)
            stats: Any = measure(call, ["target_mass", "entropy"], of_each)
            means[name] = stats.target_mass[..., rows].mean(2)
        means["entropy"] = stats.entropy[..., later].mean(2)
        for name, values in means.items():
            found[name].setdefault(call.layer, []).append(values[:wanted])

    for batch in tokens.split(size):
        arguments = model.arguments(batch[torch.arange(size) % len(batch)])
        # A model that takes any batch gets none of the example's masks, and so no padding.
        with attached.stating(False) if model.batch is None else nullcontext():
            observe(attached, arguments, partial(hook, len(batch)), model.model)
    if not found["entropy"] and names_of(attached.layers):
        raise NotImplementedError(
            "scan found no layer whose queries and keys are the input's tokens"
        )
    grids = {
        name: grid_of(attached.layers, {index: torch.cat(x).mean(0) for index, x in layers.items()})
        for name, layers in found.items()
    }
    return Scores(grids, recipe)


def repeated_tokens(
    model: TextModel, sequences: int, length: int | None, seed: int, start_token: int | None
) -> tuple[Tensor, dict[str, Any]]:
    """[sequences, tokens], and its recipe."""
    vocabulary = model.vocabulary
    if start_token is None:
        start_token = model.start_token()
    elif not 0 <= start_token < vocabulary:
        raise ValueError(f"start_token is {start_token}, and must be from 0 to {vocabulary - 1}")
    start = [] if start_token is None else [start_token]
    longest = (model.most_tokens - len(start)) // 2
    length = min(_LENGTH, longest) if length is None else length
    require_sizes(sequences=sequences, length=length)
    if not _SHORTEST <= length <= longest:
        raise ValueError(f"length is {length}, and must be from 3 to {longest} for this model")

    low, high = _TOKEN_RANGE if vocabulary >= _TOKEN_RANGE[1] else (vocabulary // 10, vocabulary)
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(low, high, (sequences, length), generator=generator)
    description = (
        f"{sequences} sequences: {f'token {start_token}' if start else 'no start token'}, then "
        f"{length} random tokens from {low} to {high - 1} (seed {seed}), twice. Scores are mean "
        f"pattern weights A[query, key]. Over the repeat, induction is A[i, i-{length - 1}] and "
        f"duplicate_token A[i, i-{length}]. Over i >= 1, previous_token is A[i, i-1], first_token "
        "A[i, 0], and entropy that of the row, in nats."
    )
    recipe = {"description": description, "sequences": sequences, "length": length, "seed": seed}
    recipe |= {"start_token": start_token, "token_range": [low, high]}
    return torch.cat([drawn.new_tensor(start).expand(sequences, -1), drawn, drawn], 1), recipe
