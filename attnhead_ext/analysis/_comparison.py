"""An input, a source that lines up with it token by token, and a metric."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnhead_ext.analysis._blending import Blender
from attnhead_ext.analysis._inputs import (
    Arguments,
    Inputs,
    arguments_for,
    has_transformers_interface,
    on_device_of,
)
from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._positions import Chooser, Positions
from attnhead_ext.analysis._runs import Hook, Staged, Visit
from attnhead_ext.analysis._snapshot import Place, Snapshot
from attnhead_ext.hooks import sites

Metric = Callable[[Any, Any], Tensor]  # from a model's outputs and inputs, to [examples]
Item = TypeVar("Item")


class _Layout(NamedTuple):
    """Which tokens of one call are no padding, each [batch, tokens]."""

    queries: Tensor
    keys: Tensor

    @staticmethod
    def of(visit: Visit) -> "_Layout":
        return _Layout(visit.queries().real, sites.real_keys(visit.call))

    def __str__(self) -> str:
        (batch, queries), keys = self.queries.shape, self.keys.shape[1]
        return f"{batch} sequences of {queries} queries and {keys} keys"


class Comparison:
    """Making one runs the source, once. Use it without gradients."""

    def __init__(
        self,
        attached: Attached,
        inputs: Inputs,
        source: Inputs,
        metric: Metric,
        site: str = "out",
        positions: Positions | None = None,
        blends: bool = False,
    ) -> None:
        if not callable(metric):
            raise TypeError(f"metric is a {type(metric).__name__}, and must be a function")
        self.attached, self.source = attached, Snapshot(sites.checked_site(site))
        self.arguments, of_source = (repeatable(attached.model, x) for x in (inputs, source))
        self._metric, self._inputs = metric, on_device_of(attached.model, inputs)
        self._chooser, self._tokens = Chooser(positions), dict[Place, Tensor | None]()
        self._layouts: dict[Place, _Layout] = {}
        self._is_packed = False
        self.blender = Blender(self.arguments, of_source)
        with self.blender.noting() if blends else nullcontext():
            attached.observe(of_source, self._note_source)
        if not self._layouts:
            raise ValueError("no head ran on the source")

    def tokens(self, visit: Visit) -> Tensor | None:
        """Those at `positions`, on the whole input. The first run must ask at every visit."""
        place = (visit.number, visit.depth)
        if place not in self._tokens:
            self._require_lined_up(visit)
            self._tokens[place] = self._chooser.chosen(visit, self.source.site)
        return self._tokens[place]

    def run(self, *hooks: Hook | Staged, arguments: Arguments | None = None) -> Any:
        """The model's outputs on the whole input."""

        def check(visit: Visit, _: Tensor) -> None:
            self.tokens(visit)

        with self.attached.hidden_runs(Staged(check, 0), *hooks):
            outputs = (arguments or self.arguments).given_to(self.attached.model)
        if missed := self._layouts.keys() - self._tokens.keys():
            raise _unpaired(min(missed)[0])
        return outputs

    def score(self, outputs: Any) -> Tensor:
        """The metric's mean."""
        values, examples = self._metric(outputs, self._inputs), self._examples()
        if not isinstance(values, Tensor):
            raise TypeError(f"metric returned a {type(values).__name__}, and must return a tensor")
        count = len(values) if self._is_packed and values.ndim == 1 else examples
        if values.numel() != count or (values.ndim > 0 and len(values) != count):
            raise ValueError(
                f"metric returned shape {list(values.shape)}, and must return one number for each "
                f"of the {examples} examples"
            )
        return values.double().mean()

    def _examples(self) -> int:
        rows = len(next(iter(self._layouts.values())).queries)
        return self.arguments.examples(rows)

    def _note_source(self, visit: Visit, out: Tensor) -> None:
        self._layouts[visit.number, visit.depth] = _Layout.of(visit)
        self._is_packed |= visit.call.sequence_starts() is not None
        self.source.note(visit, out)

    def _require_lined_up(self, visit: Visit) -> None:
        own, other = _Layout.of(visit), self._layouts.get((visit.number, visit.depth))
        if other is None:
            raise _unpaired(visit.number)
        if [x.shape for x in own] != [x.shape for x in other]:
            raise ValueError(
                f"inputs and source do not line up: in layer {visit.number}, inputs has {own}, and "
                f"source has {other}"
            )
        if not all(map(torch.equal, own, other)):
            raise ValueError(
                "inputs and source do not line up: their padding differs. Each example needs as "
                "many tokens in both"
            )


def _unpaired(layer: int) -> ValueError:
    return ValueError(f"inputs and source do not line up: layer {layer} runs more often on one")


def repeatable(model: Any, inputs: Inputs) -> Arguments:
    """Arguments that every run leaves as they were."""
    arguments = arguments_for(model, inputs)
    arguments = arguments.with_tensors(lambda x: x.clone() if x.is_inference() else x)
    if has_transformers_interface(model):
        if any(arguments.named.get(name) is not None for name in ("past_key_values", "cache")):
            raise ValueError("the input has a cache, which each run would change: give all tokens")
        if "use_cache" in inspect.signature(model.forward).parameters:
            arguments.named["use_cache"] = False
    return arguments


def with_progress(items: Sequence[Item], title: str) -> Iterable[Item]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    is_seen = (console.is_terminal or console.is_jupyter) and len(items) > 1
    return track(items, title, console=console, transient=True, disable=not is_seen)
