"""Measures what a compressed cache still knows of facts that are hidden in a text.

Each context has ten codes to be copied, and five polls whose most frequent word is to be named.
The cache is cut before any question is known.
"""

import argparse
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import avg_pool1d
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext.caches import Context, ScoredContext, measured_cut, score
from attnhead_ext.capture import name_of_cache_argument
from command_line import Run, markdown_table, start
from recall_questions import CODES, POLLS, are_right, quizzes

MODELS = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
ROOM = 324  # positions that are left after a context
KEEPS = (0.125, 0.25, 0.5)
FULL, DEFAULT, OURS, WINDOW, LAST_QUERIES = "full", "default", "keep=", "a window", "last queries"
OBSERVED, POOLED = 32, 7  # how many last queries choose, and how many neighbours share a score

Cut = tuple[str, float | None]  # a method, and its share


@dataclass
class Totals:
    codes: int = 0
    polls: int = 0
    nbytes: int = 0


def by_last_queries(heads: ah.Heads, model: Any, scored: ScoredContext) -> dict[int, Tensor]:
    """SnapKV's idea (Li et al. 2024). Scores are ranks, so each KV head keeps as many keys."""
    (cache := scored.full.copy()).crop(-OBSERVED)
    with heads.record(stats=["key_mass"]) as recording:
        last = scored.context.ids[:, -OBSERVED:]
        model(last, logits_to_keep=1, **{name_of_cache_argument(model): cache})
    ranks = {}
    for layer, ours in scored.scores.items():
        mass: Any = recording.stats(layer).key_mass
        mass = avg_pool1d(mass.unflatten(1, (ours.shape[1], -1)).sum(2), POOLED, 1, POOLED // 2)
        mass[..., -OBSERVED:] = torch.inf
        ranks[layer] = mass.argsort(2).argsort(2).float()
    return ranks


def caches_of(model: Any, ids: Tensor, has_curves: bool) -> Iterator[tuple[Cut, Any]]:
    """As `compress` makes them. The keys are scored once for all."""
    heads = ah.attach(model)
    scored = score(Context(heads._attached, ids))
    yield (FULL, None), scored.cut([1.0])  # with no spare room, which would flatter the others
    yield (DEFAULT, None), measured_cut(scored, None, None)
    if not has_curves:
        yield (OURS, 0.25), scored.cut([0.25])
        return
    age = torch.arange(ids.shape[1], device=ids.device).float()
    for method, scores in (
        (OURS, scored.scores),
        (LAST_QUERIES, by_last_queries(heads, model, scored)),
        (WINDOW, {layer: age.expand_as(x) for layer, x in scored.scores.items()}),
    ):
        for keep in KEEPS:
            yield (method, keep), replace(scored, scores=scores).cut([keep])


def measure(run: Run, name: str, text: str, options: argparse.Namespace) -> dict[Cut, Totals]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=run.dtype)
    tokens = min(options.tokens, model.config.max_position_embeddings - ROOM)
    asked = [*quizzes(text, AutoTokenizer.from_pretrained(name), options.contexts, tokens, seed=1)]
    totals: dict[Cut, Totals] = defaultdict(Totals)
    for quiz in run.progress(asked):
        ids = torch.tensor([quiz.ids], device=run.device)
        for cut, cache in caches_of(model.to(run.device), ids, options.plot is not None):
            totals[cut].nbytes += cache.nbytes
            right = are_right(model, cache, quiz.codes + quiz.polls)
            totals[cut].codes += sum(right[:CODES])
            totals[cut].polls += sum(right[CODES:])

    counts = f"codes of {CODES * len(asked)}", f"polls of {POLLS * len(asked)}"
    table = markdown_table(f"{name}, contexts of {tokens:,} tokens.", "cache", "bytes", *counts)
    for (method, keep), own in totals.items():
        share = f"{own.nbytes / totals[FULL, None].nbytes:.0%}"
        table.add_row(f"{method} {keep or ''}", share, str(own.codes), str(own.polls))
    run.console.print(table)
    return totals


def draw(results: dict[str, dict[Cut, Totals]], file: Path) -> None:
    figure = Figure(figsize=(3 * len(results), 3), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, totals) in zip(panels, results.items(), strict=True):
        full = totals[FULL, None]
        points = {cut: (100 * x.nbytes / full.nbytes, x.codes) for cut, x in totals.items()}
        for method in (OURS, LAST_QUERIES, WINDOW):
            line = [*(points[method, keep] for keep in KEEPS), points[FULL, None]]
            label = "compress, with a given keep" if method == OURS else method
            axes.plot(*zip(*line, strict=True), marker=".", label=label)
        axes.plot(*points[DEFAULT, None], "k*", markersize=12, label="compress, by default")
        axes.set(title=name.rpartition("/")[2], xlabel="bytes, % of the full cache", xlim=(0, 104))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="right codes", ylim=(-2, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(file)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: some of Python's source")
    parser.add_argument("--contexts", type=int, default=10, help="default: 10")
    parser.add_argument("--tokens", type=int, default=1000, help="in a context; default: 1000")
    parser.add_argument("--plot", type=Path, help="measures other cuts too, and draws them here")
    run, options = start(parser)
    code = "".join(map(inspect.getsource, (argparse, inspect)))
    text = options.text.read_text("utf-8-sig") if options.text else code
    results = {name: measure(run, name, text, options) for name in options.model or MODELS}
    if options.plot is not None:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
