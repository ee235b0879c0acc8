"""Following a model's runs for the length of a `with` block."""

import threading
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnhead_ext import hf
from attnhead_ext.analysis._inputs import IGNORED
from attnhead_ext.analysis._runs import Caller, History, Hook, Run, Visit
from attnhead_ext.compat import torch_internals
from attnhead_ext.hooks import Call, Edit, Layer

_UNHEARD = -1  # the level of a run that no hook sees


class _Thread(threading.local):
    def __init__(self) -> None:
        self.caller: Caller = (threading.get_ident(), 0)


_thread = _Thread()


@contextmanager
def hidden(unheard: bool = False) -> Iterator[Caller]:
    number, level = outer = _thread.caller
    _thread.caller = (number, _UNHEARD if unheard else level + 1)
    try:
        yield _thread.caller
    finally:
        _thread.caller = outer


class Listener:
    """Hands one hook the calls of a model's layers, for the length of a `with` block."""

    def __init__(
        self,
        hook: Hook,
        model: nn.Module,
        layers: Sequence[Layer],
        models: hf.Models,
        hears: Callable[[Caller], bool],
        after_run: Callable[[Run], None] | None,
    ) -> None:
        self._hook, self._model, self._layers, self._models = hook, model, layers, models
        self._hears, self._after_run = hears, after_run
        self._runs: dict[Caller, Run] = {}
        self._histories: dict[Caller, History] = {}
        self._is_open = False

    @contextmanager
    def listening(self, boundary: "Boundary", stage: int) -> Iterator[None]:
        hooks: list[tuple[int, Any]] = [
            (stage, partial(self._on_call, number)) for number in range(len(self._layers))
        ]
        for layer, hook in zip(self._layers, hooks, strict=True):
            insort(layer.hooks, hook, key=lambda x: x[0])
        boundary.listeners.append(self)
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = False
            for history in self._histories.values():
                history.self_attention = None  # which refers back to it, and holds activations
            boundary.listeners.remove(self)
            for layer, hook in zip(self._layers, hooks, strict=True):
                layer.hooks.remove(hook)

    def entered(self, module: nn.Module, options: dict[str, Any]) -> None:
        caller = _thread.caller
        if caller[1] == _UNHEARD or not self._hears(caller):
            return
        run = self._runs.get(caller)
        if run is None or run.opener is module:  # KeyboardInterrupt leaves a run open
            run = self._runs[caller] = Run(module, caller, len(self._layers))
            if not self._models.are_on_our_back_end():  # Whisper leaves it to time its tokens
                self._models.switch()
        labels = options.get("labels")
        if isinstance(labels, Tensor) and labels.ndim == 2 and _pads_by_labels(module, options):
            run.labelled = (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0

    def left(self, module: nn.Module, outputs: Any) -> None:
        run = self._runs.get(_thread.caller)
        if run is None or run.opener is not module:
            return
        del self._runs[run.caller]
        if outputs is None:  # it raised
            return
        if not self._models.are_on_our_back_end():
            raise RuntimeError("the model left our back end as it ran, so its heads were missed")
        if run.was_compiled and not is_dynamo_compiling() and self._models.are_checkpointing():
            for x in torch_internals.leaves(outputs):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(self._require_open)
        self._end(run)

    def _on_call(self, number: int, call: Call, out: Tensor) -> Edit | None:
        caller = _thread.caller
        if caller[1] == _UNHEARD or not self._hears(caller):
            return None
        run = self._runs.get(caller) or Run(None, caller, len(self._layers))
        if caller not in self._histories:
            self._histories[caller] = History()
        history = self._histories[caller]
        visit = Visit(number, run.calls[number], self._layers[number], call, run, history)
        run.calls[number] += 1
        run.was_compiled = run.was_compiled or is_dynamo_compiling()
        if visit.is_self_attention():
            history.self_attention = visit
        edit = self._hook(visit, out)
        if run.opener is None:
            self._end(run)
        return edit

    def _end(self, run: Run) -> None:
        if run.opener is self._model and run.caller in self._histories:
            self._histories[run.caller].self_attention = None
        if self._after_run is not None:
            self._after_run(run)

    def _require_open(self, _: Tensor) -> None:
        """Compiled layers keep no log of their edits for a checkpoint to apply again."""
        if not self._is_open:
            raise NotImplementedError(
                "with compiled layers and checkpointing, backward must run inside the with block"
            )


class Boundary:
    """Tells listeners when a module around the layers starts and ends.

    Its hooks stay on for as long as the model is attached: torch.compile does not notice new ones.
    """

    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    def entered(self, module: nn.Module, _: object, options: dict[str, Any]) -> None:
        for listener in tuple(self.listeners):
            listener.entered(module, options)

    def left(self, module: nn.Module, _: object, outputs: Any) -> None:
        for listener in tuple(self.listeners):
            listener.left(module, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Boundary, ()  # a copy is outside every block


def _pads_by_labels(module: nn.Module, options: dict[str, Any]) -> bool:
    """An encoder-decoder of transformers makes its decoder's input of the labels, with no mask."""
    is_pair = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    return bool(is_pair) and options.get("decoder_attention_mask") is None
