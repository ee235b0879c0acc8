"""Times compression beside the prefill, and generation from each kind of cache."""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from rich.table import Table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext._timing import time_interleaved
from attnhead_ext.capture import name_of_cache_argument
from command_line import Run, markdown_table, start
from machine import peak_memory

KEEP, NEW_TOKENS, SHORT = 0.25, 16, 16


def compression(run: Run, plain: Any, ids: Tensor) -> Table:
    heads = ah.attach(model := copy.deepcopy(plain))
    title = "Compressing, with the default keep."
    table = markdown_table(title, "tokens", "seconds", "times the prefill", "peak KiB a token")
    for tokens in (ids.shape[1] * 2 // 7, ids.shape[1] - 1):
        compress = partial(heads.compress, ids[:, :tokens])
        prefill = partial(model, ids[:, :tokens], logits_to_keep=1)
        calls = [partial(peak_memory, x, run.device) for x in (compress, prefill)]
        (own, most), (usual, _) = run.time_long_calls(calls)
        peak = most / 1024 / tokens
        table.add_row(f"{tokens:,}", f"{own:.1f}", f"{own / usual:.2f}", f"{peak:.0f}")
    return table


def generation(run: Run, plain: Any, ids: Tensor) -> Table:
    heads, context = ah.attach(model := copy.deepcopy(plain)), ids[:, :-1]
    fewer = ah.attach(pruned := copy.deepcopy(plain))
    layers, count = plain.config.num_hidden_layers, plain.config.num_attention_heads
    gone = torch.randperm(layers * count)[: layers * count // 4].tolist()
    fewer.prune([f"{x // count}.{x % count}" for x in gone])

    def filled(model: Any, cache: Any, tokens: Tensor = context) -> Any:
        model(tokens, logits_to_keep=1, **{name_of_cache_argument(model): cache})
        return cache

    makers: dict[str, tuple[Any, Callable[[], Any]]] = {
        "sdpa, DynamicCache": (plain, lambda: filled(plain, DynamicCache())),
        "DynamicCache": (model, lambda: filled(model, DynamicCache())),
        "DynamicCache, 1/4 of heads pruned": (pruned, lambda: filled(pruned, DynamicCache())),
        "cache()": (model, lambda: filled(model, heads.cache())),
        "cache(), 1/4 of heads pruned": (pruned, lambda: filled(pruned, fewer.cache())),
        f"keep={KEEP}": (model, lambda: heads.compress(context, KEEP)),
        f"keep={KEEP}, int8": (model, lambda: heads.compress(context, KEEP, dtype=torch.int8)),
        f"cache() of {SHORT} tokens": (model, lambda: filled(model, heads.cache(), ids[:, :SHORT])),
    }
    calls = [partial(generate, own, make(), ids) for own, make in run.progress([*makers.values()])]
    times = time_interleaved(calls, run.device, 30 * run.seconds)
    title = f"Generating after {context.shape[1]:,} tokens."
    table = markdown_table(title, "", "ms a token", "vs sdpa")
    for name, time in zip(makers, times, strict=True):
        table.add_row(name, f"{time / NEW_TOKENS * 1e3:.1f}", f"{times[0] / time:.2f}x")
    return table


def generate(model: Any, cache: Any, ids: Tensor) -> None:
    """Leaves the cache as it was."""
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    given = ids[:, : cache.get_seq_length() + 1]
    model.generate(given, **options, **{name_of_cache_argument(model): cache})
    cache.crop(-NEW_TOKENS)


@torch.no_grad()
def main() -> None:
    sections = {"compression": compression, "generation": generation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=7000, help="in the context; default: 7000")
    parser.add_argument("--only", choices=sections)
    run, options = start(parser)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids
    plain: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=run.dtype)
    plain.to(run.device).set_attn_implementation("sdpa")
    for name in [options.only] if options.only else sections:
        run.console.print(sections[name](run, plain, ids[:, : options.tokens + 1].to(run.device)))


if __name__ == "__main__":
    main()
