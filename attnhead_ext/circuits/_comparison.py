"""An input, a source that lines up with it token by token, and a metric."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnhead_ext.capture import (
    Arguments,
    Attachment,
    AttentionCall,
    Hook,
    Inputs,
    checked_site,
    preserved,
    uncompiled,
)
from attnhead_ext.circuits._blending import Blender
from attnhead_ext.circuits._snapshot import Place, Snapshot
from attnhead_ext.probing import Positions, Staged, TokenChooser, hidden_runs, observe

Metric = Callable[[Any, Any], Tensor]  # from a model's outputs and inputs, to [examples]
Item = TypeVar("Item")


class _Alignment(NamedTuple):
    """Which tokens of one call are no padding, each [batch, tokens]."""

    queries: Tensor
    keys: Tensor

    @staticmethod
    def of(call: AttentionCall) -> "_Alignment":
        return _Alignment(call.layout.queries().real, call.layout.keys().real)

    def __str__(self) -> str:
        (batch, queries), keys = self.queries.shape, self.keys.shape[1]
        return f"{batch} sequences of {queries} queries and {keys} keys"


class Comparison:
    """Making one runs the source, once. Use it without gradients."""

    def __init__(
        self,
        attached: Attachment,
        inputs: Inputs,
        source: Inputs,
        metric: Metric,
        site: str = "out",
        positions: Positions | None = None,
        blends: bool = False,
    ) -> None:
        if not callable(metric):
            raise TypeError(f"metric is a {type(metric).__name__}, and must be a function")
        self.attached, self.source = attached, Snapshot(checked_site(site))
        self.arguments, of_source = map(attached.interface.repeatable, (inputs, source))
        self._metric, self._inputs = metric, attached.interface.on_device(inputs)
        self._chooser = None if positions is None else TokenChooser(positions, site)
        self._tokens: dict[Place, Tensor | None] = {}
        self._layouts: dict[Place, _Alignment] = {}
        self._is_packed = False
        self.blender = Blender(self.arguments, of_source)
        with self.blender.noting() if blends else nullcontext():
            observe(attached, of_source, self._note_source)
        if not self._layouts:
            raise ValueError("no head ran on the source")

    def tokens(self, call: AttentionCall) -> Tensor | None:
        """Those at `positions`, on the whole input. The first run must ask at every visit."""
        place = (call.layer, call.depth)
        if place not in self._tokens:
            self._require_lined_up(call)
            self._tokens[place] = None if self._chooser is None else self._chooser(call)
        return self._tokens[place]

    def run(self, *hooks: Hook | Staged, arguments: Arguments | None = None) -> Any:
        """The model's outputs on the whole input."""

        def check(call: AttentionCall) -> None:
            self.tokens(call)

        with hidden_runs(self.attached, Staged(check, 0), *hooks):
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
        rows = len([*self._layouts.values()][-1].queries)  # a tower for pictures comes first
        return self.arguments.examples(rows)

    def _note_source(self, call: AttentionCall) -> None:
        self._layouts[call.layer, call.depth] = _Alignment.of(call)
        self._is_packed |= call.layout.is_packed
        self.source.note(call)

    def _require_lined_up(self, call: AttentionCall) -> None:
        own, other = _Alignment.of(call), self._layouts.get((call.layer, call.depth))
        if other is None:
            raise _unpaired(call.layer)
        if [x.shape for x in own] != [x.shape for x in other]:
            raise ValueError(
                f"inputs and source do not line up: in layer {call.layer}, inputs has {own}, and "
                f"source has {other}"
            )
        if not all(map(torch.equal, own, other)):
            raise ValueError(
                "inputs and source do not line up: their padding differs. Each example needs as "
                "many tokens in both"
            )


def _unpaired(layer: int) -> ValueError:
    return ValueError(f"inputs and source do not line up: layer {layer} runs more often on one")


@contextmanager
def measuring(attached: Attachment) -> Iterator[None]:
    """Around all of a tool's runs, so that a metric can read what a run left in the model.

    Compiled code would be compiled again for each change of the hooks.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        uncompiled,
        preserved(attached.model),
    ):
        yield


def with_progress(items: Sequence[Item], title: str) -> Iterable[Item]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    is_seen = (console.is_terminal or console.is_jupyter) and len(items) > 1
    return track(items, title, console=console, transient=True, disable=not is_seen)
