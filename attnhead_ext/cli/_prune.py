"""`attnhead prune`"""

import copy
import re
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from attnhead_ext._extras import require
from attnhead_ext._timing import time_interleaved
from attnhead_ext.analysis import attach, require_unused
from attnhead_ext.cli import _session
from attnhead_ext.cli._examples import read_examples
from attnhead_ext.cli._task import Batch, Task

_RANDOM_DRAWS, _TIMED_BATCHES = 3, 3


def prune(
    name: str,
    device: str,
    data: Path,
    held_out: Path,
    remove: str,
    output: Path,
    text_column: list[str] | None,
    label_column: str | None,
    max_tokens: int,
    normalize: bool | None,
) -> None:
    require("hf", "pandas")
    require_unused(output)
    if len(text_column or ()) > 2:
        raise ValueError("--text-column can be given at most twice")
    original, tokenizer = _session.open_model(name, device, "prune")
    _session.require_tokenizer(tokenizer, name)
    heads, task = attach(original), Task(original, tokenizer, max_tokens)
    heads.prune([])  # an unknown family fails now, and not after the ranking
    count = _count(remove, len(heads.names))
    ranking, judging = (
        task.batches(read_examples(file, text_column, label_column, task.classes))
        for file in (data, held_out)
    )

    normalize = task.classes is not None if normalize is None else normalize
    scores = heads.importance(_session.progress(ranking, "ranking heads"), normalize=normalize)
    removed = scores.top(count, largest=False)
    pruned = copy.deepcopy(original)
    attach(pruned).prune(removed)
    attach(pruned).save(output, tokenizer=tokenizer)

    def quality(model: Any, which: str) -> str:
        return task.quality(model, _session.progress(judging, f"judging {which}"))

    qualities = [quality(original, "the original"), quality(pruned, "the pruned model")]
    for seed in range(_RANDOM_DRAWS):
        with heads.ablate(heads.random(count, seed=seed)):  # which equals pruning them
            qualities.append(quality(original, f"random pruning {seed + 1} of {_RANDOM_DRAWS}"))

    table = Table(
        "", *(Column(x, justify="right") for x in ("before", "after", "random")), box=None
    )
    models = (original, pruned)
    table.add_row("heads", *(str(len(attach(model).names)) for model in (*models, pruned)))
    table.add_row(task.measure, *qualities[:2], ", ".join(qualities[2:]))
    table.add_row("parameters", *(f"{model.num_parameters():,}" for model in models))
    table.add_row("size", *(f"{model.get_memory_footprint() / 1e6:,.1f} MB" for model in models))
    table.add_row("speed", "1.00x", f"{_speedup(task, *models, judging):.2f}x")
    console = Console(highlight=False, markup=False, emoji=False, width=100)
    console.print(table)
    console.print("Removed:", *(head for head in heads.names if head in removed))
    console.print(f"Saved to {output}, which attnhead_ext.load opens.", soft_wrap=True)


def _count(amount: str, heads: int) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *%|(\d+)", amount.strip())
    if match is None:
        raise ValueError(f"--remove is {amount!r}, and must be a share such as 50%, or a count")
    count = int(match[2]) if match[2] else round(heads * float(match[1]) / 100)
    if not 1 <= count <= heads:
        raise ValueError(f"--remove {amount} is {count} heads, and must be from 1 to {heads}")
    return count


def _speedup(task: Task, original: Any, pruned: Any, batches: list[Batch]) -> float:
    sample = batches[:: -(-len(batches) // _TIMED_BATCHES)]
    calls = [partial(task.quality, model, sample) for model in (original, pruned)]
    with _session.status("timing"):
        before, after = time_interleaved(calls, original.device, seconds=1)
    return before / after
