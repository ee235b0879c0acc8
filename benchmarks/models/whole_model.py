"""Times GPT-2 on our back end beside transformers' sdpa and eager, interleaved in one run."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from torch import Tensor
from transformers import AutoModelForCausalLM

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext._timing import time_interleaved
from command_line import start

BACKENDS = ("attnhead", "sdpa", "eager")


def training_step(model: Any, tokens: Tensor) -> None:
    """With the model's own dropout, and no optimizer."""
    model.train().zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


@torch.no_grad()
def prefill(model: Any, tokens: Tensor) -> Any:
    return model.eval()(tokens, logits_to_keep=1).logits


def generation(model: Any, tokens: Tensor) -> Any:
    return model.eval().generate(tokens[:, :256], min_new_tokens=32, max_new_tokens=32)


TASKS: dict[str, Callable[[Any, Tensor], object]] = {
    "training step, 1,024 tokens": training_step,
    "prefill, 1,024 tokens": prefill,
    "32 new tokens after 256": generation,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    run, options = start(parser)
    ah.hf.register()
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=run.dtype)
    model.to(run.device).generation_config.pad_token_id = 0
    tokens = torch.randint(1, model.config.vocab_size // 2, (1, 1024), device=run.device)

    def on(backend: str, task: Callable[[Any, Tensor], object]) -> Any:
        model.set_attn_implementation(backend)  # one set of weights, at one place in memory
        return task(model, tokens)

    ours, eager = on("attnhead", prefill), on("eager", prefill)
    allowed = max(1e-4, 8 * torch.finfo(run.dtype).eps) * eager.abs().max().item()
    torch.testing.assert_close(ours, eager, rtol=0, atol=allowed)

    table = Table("", "ours, ms", "vs sdpa", "vs eager", box=None)

    def add_row(name: str, calls: Sequence[Callable[[], object]]) -> None:
        own, *others = time_interleaved(calls, run.device, 10 * run.seconds)
        table.add_row(name, f"{own * 1e3:,.0f}", *(f"{other / own:.2f}x" for other in others))

    for name, task in run.progress(list(TASKS.items())):
        add_row(name, [partial(on, backend, task) for backend in BACKENDS])

    def recorded(model: Any, tokens: Tensor) -> None:
        with heads.record(targets=torch.arange(1024) - 1):
            prefill(model, tokens)

    heads = ah.attach(model)
    calls = [partial(on, "attnhead", recorded), *(partial(on, x, prefill) for x in BACKENDS[1:])]
    add_row("prefill, recording every statistic", calls)
    run.console.print(table)


if __name__ == "__main__":
    main()
