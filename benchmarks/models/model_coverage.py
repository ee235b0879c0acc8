"""Tries each tool on a tiny model of every causal language model in transformers.

Results are compared with the model's own eager attention, and sorted into right, refused and wrong.
"""

import argparse
import copy
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
import tiny_models
from command_line import markdown_table
from plain_hooks import Eager

RIGHT, REFUSED, WRONG, CRASHED = VERDICTS = ("right", "refused", "wrong", "crashed")
TOKEN, NEW_TOKENS = 7, 4


def assert_near(found: Tensor, expected: Tensor, least: float = 0) -> None:
    size = max(float(expected.abs().max()), least)
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=2e-3 * size)


def metric(outputs: Any, _: object = None) -> Tensor:
    return outputs.logits[:, -1].log_softmax(-1)[:, TOKEN]  # type: ignore[no-any-return]


class Trial:
    """Each public method tries one tool, and raises an AssertionError if it is wrong."""

    def __init__(self, model: Any, inputs: dict[str, Any], source: dict[str, Any]) -> None:
        self._eager, self._model = Eager(model), copy.deepcopy(model)
        self._inputs, self._source, self._real = inputs, source, inputs["attention_mask"].bool()
        self._logits = self._eager.run(inputs).logits
        self._outs, self._patterns = self._eager.outs, self._eager.patterns
        self.uses_back_ends = bool(self._outs)
        self._generated = _generated(model, inputs) if self.uses_back_ends else torch.empty(0)

    @property
    def kind(self) -> str:
        config, modules = self._model.config.get_text_config(), [*self._model.modules()]
        types = {*(getattr(config, "layer_types", None) or ())}
        signs = {
            "with an indexer": any(getattr(x, "indexer", None) for x in modules),
            "latent": getattr(config, "kv_lora_rank", None),
            "hybrid": types & {"linear_attention", "conv", "hybrid", "hybrid_sliding"},
            "with shared keys": any(getattr(x, "is_kv_shared_layer", False) for x in modules),
        }
        return next((kind for kind, is_so in signs.items() if is_so), "plain")

    @property
    def _heads(self) -> ah.Heads:
        return ah.attach(self._model)

    def forward(self) -> None:
        assert set(self._outs) <= set(self._heads.layers)
        self._assert_logits(self._logits)

    def record(self) -> None:
        heads = self._heads
        with heads.record(heads.names, activations=heads.names) as recording:
            self._model(**self._inputs)
        for path in self._over_tokens():
            name, pattern = self._name(path, 1), self._patterns[path][-1][:, 1]
            # Some families' patterns are from before a sink takes its share.
            rows = (x[self._real] for x in (recording.pattern(name), pattern))
            found, expected = (x / x.sum(1, keepdim=True) for x in rows)
            assert_near(found, expected)
            assert_near(
                recording.activation(name)[self._real], self._outs[path][-1][:, :, 1][self._real]
            )
            entropy = recording.stats(name).entropy
            assert entropy is not None
            assert torch.equal(entropy.isnan(), ~self._real)

    def ablate(self) -> None:
        with self._heads.ablate([self._name(path, 1) for path in self._outs]):
            self._assert_logits(self._eager.run(self._inputs, _without_head_1).logits)

    def effects(self) -> None:
        table = self._heads.effects(self._inputs, self._source, metric)
        for path in dict.fromkeys([min(self._outs), max(self._outs)]):
            self._eager.run(self._source)
            sources = iter(self._eager.outs[path])

            def patched(own: str, x: Tensor, path: str = path, sources: Any = sources) -> Tensor:
                return x if own != path else x.where(_others(x), next(sources))

            usual = metric(self._eager.run(self._inputs)).mean()
            expected = metric(self._eager.run(self._inputs, patched)).mean() - usual
            assert_near(table[self._name(path, 1)], expected, least=0.01)

    def logit_attribution(self) -> None:
        table, layers = self._heads.logit_attribution(self._inputs, TOKEN), self._heads.layers
        expected = self._eager.attribution(self._inputs, TOKEN)
        found = [table[layers.index(path), : len(x)] for path, x in expected.items()]
        assert_near(torch.cat(found), torch.cat([*expected.values()]))

    def edges(self) -> None:
        """Only that it gives numbers: the tests compare them on some families."""
        table = self._heads.edges(self._inputs, self._source, metric)
        assert torch.tensor(table.effect.tolist()).isfinite().all()
        assert len(table) or len(self._outs) == 1

    def weights(self) -> None:
        """The same."""
        name = self._name([*self._outs][-1], 1)
        assert all(x(name).norm() > 0 for x in (self._heads.qk_circuit, self._heads.ov_circuit))

    def prune(self) -> None:
        heads = ah.attach(model := copy.deepcopy(self._model))
        heads.prune([self._name(path, 1) for path in self._outs])
        self._assert_logits(self._eager.run(self._inputs, _without_head_1).logits, model)

    def cache(self) -> None:
        self._assert_generates(self._heads.cache())

    def compress(self) -> None:
        tokens = self._real.shape
        context = {name: x[:, :-1] if x.shape == tokens else x for name, x in self._inputs.items()}
        self._assert_generates(self._heads.compress(context, keep=1))

    def _name(self, path: str, head: int) -> str:
        return f"{self._heads.layers.index(path)}.{head}"

    def _over_tokens(self) -> list[str]:
        return [path for path, outs in self._outs.items() if outs[0].shape[:2] == self._real.shape]

    def _assert_logits(self, expected: Tensor, model: Any = None) -> None:
        assert_near((model or self._model)(**self._inputs).logits[self._real], expected[self._real])

    def _assert_generates(self, cache: Any) -> None:
        found = _generated(self._model, self._inputs, past_key_values=cache, use_cache=True)
        assert_near(found, self._generated)


def _generated(model: Any, inputs: dict[str, Any], **options: Any) -> Tensor:
    options |= {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **options).logits)


def trial_of(kind: str) -> Trial:
    """With padding, unless the model lets that reach real tokens: each back end gives padding
    outputs of its own."""
    model, inputs = tiny_models.tiny(kind), tiny_models.tokens()
    ids, real = inputs["input_ids"], inputs["attention_mask"]
    first, second = (
        model(input_ids=x, attention_mask=real).logits[:, -1] for x in (ids, ids.clamp(min=3))
    )
    padding = 4 * torch.allclose(first, second, atol=1e-4)
    return Trial(model, *(tiny_models.tokens(seed, padding=padding) for seed in (0, 1)))


def _others(out: Tensor) -> Tensor:
    return torch.arange(out.shape[2])[:, None] != 1


def _without_head_1(_: str, out: Tensor) -> Tensor:
    return out * _others(out)


TOOLS = [name for name, x in vars(Trial).items() if callable(x) and not name.startswith("_")]


def outcome(attempt: Callable[[], None]) -> tuple[str, str]:
    """A verdict, and the error's start. A refusal is an error that our own code raises."""
    try:
        attempt()
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = "attnhead_ext" in last.filename and (last.line or "").startswith("raise")
        verdict = REFUSED if is_ours else WRONG if isinstance(error, AssertionError) else CRASHED
        return verdict, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return RIGHT, ""


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types; the default is all")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    options, counts = parser.parse_args(), Counter[tuple[str, str, str]]()
    warnings.simplefilter("ignore")
    for kind in options.kinds or tiny_models.kinds():
        try:
            trial = trial_of(kind)
        except Exception as error:  # each family refuses in a way of its own
            print(f"{kind}: not shrunk: {' '.join(repr(error).split())[:150]}", flush=True)
            continue
        if not trial.uses_back_ends:
            print(f"{kind}: uses no attention back end", flush=True)
            continue
        for tool in options.tools:
            verdict, cause = outcome(getattr(trial, tool))
            counts.update((x, tool, verdict) for x in (trial.kind, "all"))
            if verdict != RIGHT:
                print(f"{kind}: {tool} {verdict}: {cause}", flush=True)
    table = markdown_table("Right", "kind", "families", *options.tools)
    for kind in sorted({x for x, *_ in counts}, key=lambda x: (x == "all", x)):
        families = sum(counts[kind, options.tools[0], x] for x in VERDICTS)
        table.add_row(kind, str(families), *(str(counts[kind, x, RIGHT]) for x in options.tools))
    faults = sum(n for (kind, _, x), n in counts.items() if kind == "all" and x in (WRONG, CRASHED))
    Console(width=200).print(table, f"Wrong or crashed: {faults}")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main())
