"""`attnhead prune`"""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from attnhead_ext._extras import require
from attnhead_ext._timing import time_interleaved
from attnhead_ext.cli import _outputs, _session
from attnhead_ext.cli._curve import plot_curve
from attnhead_ext.cli._examples import Examples, read_examples
from attnhead_ext.cli._quality import Quality
from attnhead_ext.cli._ranking import Ranking
from attnhead_ext.cli._task import Batch, Task
from attnhead_ext.heads import attach
from attnhead_ext.pruning import require_unused

ROUNDS = 4
_RANDOM_DRAWS, _TIMED_BATCHES = 3, 3
_FEWEST_TO_TELL = 6  # examples, even if every one favours the same model


def prune(
    name: str,
    device: str,
    data: Path,
    held_out: Path,
    remove: str,
    output: Path,
    text_column: list[str] | None,
    label_column: str | None,
    max_tokens: int | None,
    normalize: bool | None,
    even: bool,
    portable: bool,
    rounds: int,
    plot: Path | None,
) -> None:
    require("hf", "pandas")
    require_unused(output)
    _outputs.require_picture(plot)
    _outputs.require_writable(name, [data, held_out], plot, folder=output)
    if len(text_column or ()) > 2:
        raise ValueError("--text-column can be given at most twice")
    if rounds < 1:
        raise ValueError(f"--rounds is {rounds}, and must be at least 1")
    original, tokenizer = _session.open_text_model(name, device, "prune")
    _session.require_tokenizer(tokenizer, name)
    heads, task = attach(original), Task(original, tokenizer, max_tokens)
    count, ranking = _count(remove, len(heads.names)), Ranking(heads, even)
    if not (trial := ranking.at_random(count, 0)):
        raise ValueError(f"--remove {remove} is too little to leave even layers with equal groups")
    _pruned(original, trial)  # a model that cannot be pruned fails now, and not after the ranking
    batches: dict[Path, list[Batch]] = {}
    notes: list[str] = []
    for file in dict.fromkeys((data, held_out)):
        examples = read_examples(file, text_column, label_column, task.classes)
        batches[file], too_long = task.batches(examples)
        notes += _notes_on(file, examples, too_long, task)
    judging = batches[held_out]

    normalize = task.classes is not None if normalize is None else normalize
    ranking.rank(batches[data], count, min(rounds, count), normalize)
    removed = ranking.by_importance(count)
    pruned = _pruned(original, removed)
    notes += ["Removed: " + " ".join(head for head in heads.names if head in removed)]
    notes += _save(pruned, tokenizer, output, portable)

    known: dict[frozenset[str], Quality] = {}

    def judge(without: Sequence[str], which: str) -> Quality:
        if (key := frozenset(without)) not in known:
            with heads.ablate(without):  # which equals pruning them
                known[key] = task.quality(original, _session.progress(judging, f"judging {which}"))
        return known[key]

    before = judge([], "the original")
    after = task.quality(pruned, _session.progress(judging, "judging the pruned model"))
    randoms = [
        judge(ranking.at_random(count, seed), f"random pruning {seed + 1} of {_RANDOM_DRAWS}")
        for seed in range(_RANDOM_DRAWS)
    ]
    table = _table(task, original, pruned, before, after, randoms)
    table.add_row("speed", "1.00x", f"{_speedup(task, original, pruned, judging):.2f}x")
    if plot is not None:
        plot_curve(ranking, judge, len(heads.names), count, _RANDOM_DRAWS, task.measure, plot)
    console = Console(highlight=False, markup=False, emoji=False, width=100)
    console.print(table)
    console.print(_verdict(before, after, randoms), *notes, sep="\n", soft_wrap=True)


def _notes_on(file: Path, examples: Examples, too_long: int, task: Task) -> Iterator[str]:
    if examples.title_rows:
        yield f"Skipped {examples.title_rows} of {file}'s rows: above the header."
    if examples.skipped:
        yield f"Skipped {examples.skipped} of {file}'s rows: no text."
    if too_long:
        how = "into pieces of" if task.classes is None else "short at"
        count = len(examples.texts[0])
        yield f"Cut {too_long} of {file}'s {count} texts {how} {task.length} tokens."


def _pruned(original: Any, names: Sequence[str]) -> Any:
    pruned = copy.deepcopy(original)
    attach(pruned).prune(names)
    return pruned


def _save(pruned: Any, tokenizer: Any, output: Path, portable: bool) -> list[str]:
    """Returns what there is to say of it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        attach(pruned).save(output, tokenizer=tokenizer, portable=portable)
    opener = "transformers" if portable else "attnhead_ext.load"
    return [f"Saved to {output}, which {opener} opens.", *(f"Note: {x.message}." for x in caught)]


def _table(
    task: Task, original: Any, pruned: Any, before: Quality, after: Quality, randoms: list[Quality]
) -> Table:
    table = Table(
        "", *(Column(x, justify="right") for x in ("before", "after", "random")), box=None
    )
    models = (original, pruned)
    table.add_row("heads", *(str(len(attach(model).names)) for model in (*models, pruned)))
    table.add_row(task.measure, str(before), str(after), ", ".join(map(str, randoms)))
    table.add_row(
        "95% interval", *(" to ".join(map(x.text, x.interval())) for x in (before, after))
    )
    table.add_row("parameters", *(f"{model.num_parameters():,}" for model in models))
    table.add_row("size", *(f"{model.get_memory_footprint() / 1e6:,.1f} MB" for model in models))
    return table


def _verdict(before: Quality, after: Quality, randoms: list[Quality]) -> str:
    if len(after.sums) < _FEWEST_TO_TELL:
        return f"--eval has too few examples to tell a difference from noise: {len(after.sums)}."
    tokens = "" if after.is_accuracy else f" ({int(after.counts.sum()):,} tokens)"
    verdicts = Counter(after.against(x) for x in randoms)
    others = " and ".join(f"{verdict} {count}" for verdict, count in sorted(verdicts.items()))
    return (
        f"On {len(after.sums):,} examples{tokens}, the pruned model is {after.against(before)} the "
        f"original. It is {others} of the {len(randoms)} random choices."
    )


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
