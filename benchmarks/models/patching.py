"""Times the sweeps of `effects` on GPT-2 beside plain hooks, or measures their memory.

With --lens it times TransformerLens 4 alone, which needs an environment of its own.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import attnhead_ext as ah
from command_line import Run, markdown_table, start
from indirect_objects import Task, new_task
from machine import peak_memory

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def with_plain_hooks(model: Any, task: Task) -> Tensor:
    """One pass for each head, with logits for the last token only."""
    projections, stored = [x.attn.c_proj for x in model.transformer.h], list[Tensor]()

    def score() -> Tensor:
        return task.metric(model(task.inputs, logits_to_keep=1, use_cache=False), None).mean()

    def patch(layer: int, head: int, _: object, given: tuple[Tensor]) -> Tensor:
        out, own = given[0].clone(), slice(64 * head, 64 * (head + 1))
        out[..., own] = stored[layer][..., own]
        return out

    hooks = [x.register_forward_pre_hook(lambda _, x: stored.append(x[0])) for x in projections]
    model(task.source, logits_to_keep=1, use_cache=False)
    for hook in hooks:
        hook.remove()
    effects = torch.zeros(12, 12)
    for layer, head in torch.ones(12, 12).nonzero().tolist():
        with projections[layer].register_forward_pre_hook(partial(patch, layer, head)):
            effects[layer, head] = score()
    return effects - score().cpu()


def speed(run: Run, task: Task) -> None:
    plain, model = (load(run, GPT2) for _ in range(2))
    effects = partial(ah.attach(model).effects, source=task.source, metric=task.metric)
    last_only = {"input_ids": task.inputs, "logits_to_keep": 1}
    sweeps: dict[str, Callable[[], Any]] = {
        "plain hooks, logits_to_keep=1": partial(with_plain_hooks, plain, task),
        "exact, logits_to_keep=1": partial(effects, last_only),
        "exact": partial(effects, task.inputs),
        "gradient": partial(effects, task.inputs, method="gradient"),
        "one forward pass": torch.no_grad()(partial(plain, task.inputs)),
    }
    times, results = zip(*run.time_long_calls([*sweeps.values()]), strict=True)
    for found in results[1:3]:
        torch.testing.assert_close(found, results[0], rtol=0, atol=0.01)
    table = markdown_table("GPT-2's 144 heads.", "", "seconds", "vs plain hooks", "forward passes")
    for name, time in zip(sweeps, times, strict=True):
        table.add_row(name, f"{time:.2f}", f"{times[0] / time:.1f}x", f"{time / times[-1]:.1f}")
    run.console.print(table)


def lens(run: Run, task: Task) -> None:
    from transformer_lens import TransformerBridge, patching

    def metric(logits: Tensor) -> Tensor:
        return task.metric(SimpleNamespace(logits=logits), None).mean()

    model = TransformerBridge.boot_transformers(GPT2, device=str(run.device))
    model.enable_compatibility_mode()

    @torch.no_grad()
    def sweep() -> Any:
        _, cache = model.run_with_cache(task.source)
        scores = patching.get_act_patch_attn_head_out_all_pos(model, task.inputs, cache, metric)
        return scores - metric(model(task.inputs))

    ((time, effects),) = run.time_long_calls([sweep])
    run.console.print(f"TransformerLens: {time:.1f} s; head 5.5 has {effects[5, 5]:.3f}")


def memory(run: Run) -> None:
    heads = ah.attach(load(run, SMOLLM2))
    table = markdown_table("First-order effects of SmolLM2-135M's 270 heads.", "tokens", "GiB")
    for tokens in run.progress([1000, 2000, 4000]):
        inputs, source = torch.randint(1000, (2, 1, tokens), device=run.device)
        call = partial(
            heads.effects, inputs, source, lambda x, _: x.logits[:, -1, 0], method="gradient"
        )
        table.add_row(f"{tokens:,}", f"{peak_memory(call, run.device) / 2**30:.2f}")
    run.console.print(table)


def load(run: Run, name: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=run.dtype)
    return model.to(run.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--memory", action="store_true")
    choice.add_argument("--lens", action="store_true")
    run, options = start(parser)
    if options.memory:
        return memory(run)
    task = Task(*(x.to(run.device) for x in new_task(AutoTokenizer.from_pretrained(GPT2))))
    (lens if options.lens else speed)(run, task)


if __name__ == "__main__":
    main()
