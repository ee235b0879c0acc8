"""Measures what a compressed cache still knows: codes hidden in a text, and the text that follows.

Each context has four sentences " The secret code for WORD is 12345. ". The cache is cut before any
question is known, and an answer is right if greedy decoding would give the whole code.
"""

import argparse
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext.caches import score
from attnhead_ext.capture import name_of_cache_argument
from command_line import markdown_table, start

DEPTHS = (0.1, 0.35, 0.6, 0.8)
WORDS = "apple river tiger candle garden planet window forest silver dragon castle violin".split()  # noqa: SIM905
FOLLOWING = 256  # tokens that perplexity is measured on


class Context(NamedTuple):
    ids: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer
    following: list[int]


class Cut(NamedTuple):
    name: str
    keep: float
    dtype: torch.dtype | None = None
    is_window: bool = False


CUTS = [
    Cut("full", 1),
    Cut("full, int8", 1, torch.int8),
    *(
        cut
        for keep in (0.25, 0.125)
        for cut in (
            Cut(f"keep={keep}", keep),
            Cut(f"keep={keep}, int8", keep, torch.int8),
            Cut("a window of that size", keep, is_window=True),
        )
    ),
]


@dataclass
class Totals:
    right: int = 0
    loss: float = 0
    nbytes: int = 0


def contexts_of(text: str, tokenizer: Any, count: int, tokens: int) -> Iterator[Context]:
    def encode(words: str) -> list[int]:
        return list(tokenizer(words, add_special_tokens=False, verbose=False).input_ids)

    ids, span, choice = encode(text), tokens + FOLLOWING + 1, random.Random(0)
    if len(ids) < span:
        raise SystemExit(f"the text has {len(ids):,} tokens, and needs {span:,}")
    for index in range(count):
        first = index * (len(ids) - span) // count  # in a short text, contexts overlap
        codes = {word: choice.randrange(10_000, 100_000) for word in choice.sample(WORDS, 4)}
        needles = [encode(f" The secret code for {word} is {x}. ") for word, x in codes.items()]
        end = first + tokens - sum(map(len, needles))
        own = ids[first:end]
        for depth, needle in reversed([*zip(DEPTHS, needles, strict=True)]):
            place = int(depth * (end - first))
            own[place:place] = needle
        asked = [
            (encode(f"\nThe secret code for {w} is"), encode(f" {x}")) for w, x in codes.items()
        ]
        yield Context(own, asked, ids[end : end + FOLLOWING + 1])


def caches_of(heads: Any, ids: Tensor) -> Iterator[Any]:
    """One for each cut, as `compress` makes them. The keys are scored once for all."""
    scored = score(heads._attached, ids)
    age = torch.arange(ids.shape[1], device=ids.device).float()
    latest = replace(scored, scores={layer: age.expand_as(x) for layer, x in scored.scores.items()})
    for cut in CUTS:
        yield (latest if cut.is_window else scored).fill(heads.cache(dtype=cut.dtype), cut.keep)


def logits_after(model: Any, cache: Any, ids: list[int]) -> Tensor:
    """For each token but the first."""
    given = {name_of_cache_argument(model): cache.copy()}
    logits: Tensor = model(torch.tensor([ids[:-1]], device=model.device), **given).logits
    return logits[0].float().cpu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's own reference")
    parser.add_argument("--contexts", type=int, default=25, help="default: 25")
    parser.add_argument("--tokens", type=int, default=2000, help="in a context; default: 2000")
    run, options = start(parser)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    contexts = list(contexts_of(text, tokenizer, options.contexts, options.tokens))
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=run.dtype)
    heads, totals = ah.attach(model.to(run.device)), [Totals() for _ in CUTS]

    for ids, questions, following in run.progress(contexts):
        caches = caches_of(heads, torch.tensor([ids], device=run.device))
        for total, cache in zip(totals, caches, strict=True):
            total.nbytes += cache.nbytes
            for question, answer in questions:
                logits = logits_after(model, cache, question + answer)
                total.right += logits[-len(answer) :].argmax(1).tolist() == answer
            logits = logits_after(model, cache, following)
            total.loss += float(
                torch.nn.functional.cross_entropy(logits, torch.tensor(following[1:]))
            )

    count = len(contexts)
    title = f"{options.model}, {count} contexts of {options.tokens:,} tokens."
    table = markdown_table(title, "cache", "MiB", f"right of {len(DEPTHS) * count}", "perplexity")
    for cut, total in zip(CUTS, totals, strict=True):
        figures = f"{total.nbytes / count / 2**20:.1f}", str(total.right)
        table.add_row(cut.name, *figures, f"{math.exp(total.loss / count):.2f}")
    run.console.print(table)


if __name__ == "__main__":
    main()
