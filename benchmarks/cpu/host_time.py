"""Times calls so small that their kernels take almost nothing, beside torch's SDPA.

That leaves the host's own time, which a GPU waits for in decoding.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext._timing import time_interleaved
from attnhead_ext.capture import name_of_cache_argument
from command_line import Run, markdown_table, start

NEW_TOKENS = (32, 256)  # after a prompt of 8
# Its name, our call, torch's, and the calls or tokens that each stands for.
Comparison = tuple[str, Callable[[], object], Callable[[], object], int]


def single_calls(run: Run) -> Iterator[Comparison]:
    plain: list[Any]
    plain, bias = [run.randn(1, 1, 4, 16) for _ in "qkv"], run.randn(4, 4)
    cases: dict[str, list[Any]] = {
        "plain": plain,
        "boolean mask": [*plain, bias > -1],
        "float mask": [*plain, bias],
        "needs a gradient": [x.clone().requires_grad_() for x in plain],
    }
    for function in (ah.attention, ah.scaled_dot_product_attention):
        for name, inputs in cases.items():
            torchs = partial(scaled_dot_product_attention, *inputs)
            yield f"{function.__name__}, {name}", partial(function, *inputs), torchs, 1

    q, k, v = (run.randn(1, 1, 1, 16) for _ in "qkv")
    caches, angles = [run.randn(1, 16, 1, 16) for _ in "kv"], run.randn(16, 8)
    lengths = torch.tensor([3], dtype=torch.int32, device=run.device)
    arguments = (q, caches[0], caches[1], k, v, angles.cos(), angles.sin(), lengths)
    appending = partial(ah.flash_attn.flash_attn_with_kvcache, *arguments, causal=True)
    torchs = partial(scaled_dot_product_attention, *plain)
    yield "flash_attn_with_kvcache, appending with rotary positions", appending, torchs, 1


def generation(run: Run) -> Iterator[Comparison]:
    config = transformers.LlamaConfig(
        num_hidden_layers=8,
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=64,
    )
    torchs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    ours = copy.deepcopy(torchs.to(run.device, run.dtype).eval())
    heads, ids = ah.attach(ours), torch.randint(3, 64, (1, 8), device=run.device)
    cache_argument = name_of_cache_argument(ours)

    def generate(model: Any, count: int, new_cache: Callable[[], object] = lambda: None) -> object:
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        given = {"attention_mask": torch.ones_like(ids), cache_argument: new_cache()}
        return model.generate(ids, do_sample=False, pad_token_id=0, **counts, **given)

    for count in NEW_TOKENS:
        baseline, attached = partial(generate, torchs, count), partial(generate, ours, count)
        yield f"each of {count} tokens of generate, 8 layers", attached, baseline, count
        yield "the same with heads.cache()", partial(attached, heads.cache), baseline, count


def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__))
    table = markdown_table("Microseconds", "", "ours", "torch's SDPA", "ours / torch's")
    for name, *calls, count in run.progress([*single_calls(run), *generation(run)]):
        ours, torchs = (1e6 * x / count for x in time_interleaved(calls, run.device, run.seconds))
        table.add_row(name, f"{ours:.1f}", f"{torchs:.1f}", f"{ours / torchs:.2f}")
    run.console.print(table)


if __name__ == "__main__":
    main()
