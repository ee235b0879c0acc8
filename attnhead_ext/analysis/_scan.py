"""Scores that find known kinds of heads, on random tokens that repeat (Olsson et al. 2022)."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._queries import QueryFinder, measure
from attnhead_ext.analysis._tables import Scores
from attnhead_ext.hf import Layer
from attnhead_ext.spec import require_sizes

if TYPE_CHECKING:
    from attnhead_ext.hf import Call

_LENGTH, _TOKEN_RANGE = 50, (1000, 10000)


def scan(
    attached: Attached, sequences: int, length: int | None, seed: int, start_token: int | None
) -> Scores:
    tokens, recipe = repeated_tokens(attached, sequences, length, seed, start_token)
    length, position = recipe["length"], torch.arange(tokens.shape[1])
    repeat, later = slice(-length, None), slice(1, None)
    # Each score's key for every query, and the queries that it is the mean over.
    targets = {
        "induction": (position - length + 1, repeat),
        "previous_token": (position - 1, later),
        "duplicate_token": (position - length, repeat),
        "first_token": (position * 0, later),
    }
    found: dict[str, dict[int, Tensor]] = {name: {} for name in (*targets, "entropy")}
    find_queries = QueryFinder()

    def hook(layer: Layer, call: "Call", _: Tensor) -> None:
        queries = find_queries(layer, call)
        for name, (keys, rows) in targets.items():
            keys = keys.to(call.q.device).expand(sequences, -1)
            stats: Any = measure(call, queries, ["target_mass", "entropy"], keys)
            found[name][layer.index] = stats.target_mass[..., rows].mean((0, 2))
        found["entropy"][layer.index] = stats.entropy[..., later].mean((0, 2))

    attached.observe(text_inputs(attached, tokens), hook)
    return Scores({name: attached.grid(x) for name, x in found.items()}, recipe)


def text_inputs(attached: Attached, tokens: Tensor) -> dict[str, Tensor]:
    """An encoder-decoder gets the tokens on both sides."""
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    is_pair = attached.model.config.is_encoder_decoder
    return inputs | {"decoder_input_ids": tokens} if is_pair else inputs


def require_text_model(attached: Attached, task: str) -> None:
    if attached.model.main_input_name != "input_ids":
        raise NotImplementedError(
            f"{task} needs a model that reads tokens, which the {attached.family} family does not"
        )


def most_tokens(model: Any) -> int:
    """Some tables of positions start after the padding token's row."""
    limit: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    return limit if skipped is None else limit - int(skipped) - 1


def repeated_tokens(
    attached: Attached, sequences: int, length: int | None, seed: int, start_token: int | None
) -> tuple[Tensor, dict[str, Any]]:
    """[sequences, tokens], and its recipe."""
    require_text_model(attached, "scan")
    vocabulary = attached.model.config.get_text_config().vocab_size
    if start_token is None:
        start_token = _own_start_token(attached.model, vocabulary)
    elif not 0 <= start_token < vocabulary:
        raise ValueError(f"start_token is {start_token}, and must be from 0 to {vocabulary - 1}")
    start = [] if start_token is None else [start_token]
    longest = (most_tokens(attached.model) - len(start)) // 2
    length = min(_LENGTH, longest) if length is None else length
    require_sizes(sequences=sequences, length=length)
    if not 3 <= length <= longest:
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


def _own_start_token(model: Any, vocabulary: int) -> int | None:
    config = model.config.get_text_config()
    known = [getattr(config, f"{x}_token_id", None) for x in ("bos", "cls", "decoder_start")]
    if known == [None] * 3:  # only BERT's tokenizer knows its [CLS]
        known = [getattr(own_tokenizer(model), "cls_token_id", None)]
    return next((x for x in known if x is not None and 0 <= x < vocabulary), None)


def own_tokenizer(model: Any) -> Any:
    """The one that lies where the model came from, or None."""
    from transformers import AutoTokenizer

    if not model.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    # Without its files, transformers makes up one that has nothing but special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
