"""Following a model's runs while sessions are open, and making an AttentionCall of each call."""

from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnhead_ext.capture._call import Activations, AttentionCall
from attnhead_ext.capture._layer import Edit, Layer
from attnhead_ext.capture._layout import Ends, TokenLayout
from attnhead_ext.capture._runs import Caller, PaddingStatement, Run, this_thread
from attnhead_ext.capture._transformers.generation import tell_own_cache
from attnhead_ext.capture._transformers.models import TransformersModels
from attnhead_ext.compat import stored, torch_internals

Hook = Callable[[AttentionCall], Edit | None]


class Watcher(Protocol):
    """What the tracker needs of a session."""

    hooks: list[tuple[int, Hook]]  # each with its stage
    hears: Callable[[Caller], bool]
    after_run: Callable[[Run], None]


class _History:
    """What one caller's calls leave for those that follow, maybe in a later run."""

    def __init__(self) -> None:
        self.run: Run | None = None  # which is open
        self.latest: AttentionCall | None = None
        self.self_attention: TokenLayout | None = None  # the latest
        self.ends: Ends = {}


@stored
class Tracker:
    """`entered` and `left` are hooks on the modules around the layers. They stay on for as long as
    the model is attached, since torch.compile does not notice new ones."""

    def __init__(self) -> None:
        self._watchers: list[Watcher] = []
        self._histories: dict[Caller, _History] = {}
        self.statements: list[PaddingStatement] = []

    def __getstate__(self) -> dict[str, Any]:
        return {}  # a copy is outside every block

    def __setstate__(self, _: object) -> None:
        Tracker.__init__(self)

    def statement(self) -> PaddingStatement | None:
        """This thread's latest, or else any thread's."""
        own = [x for x in self.statements if x.thread == this_thread.caller[0]] or self.statements
        return own[-1] if own else None

    @contextmanager
    def watching(
        self, watcher: Watcher, model: nn.Module, layers: list[Layer], models: TransformersModels
    ) -> Iterator[None]:
        self._model, self._layers, self._models = model, layers, models
        hooks: list[tuple[Layer, Any]] = [
            (layer, (stage, partial(self._on_call, watcher, hook, number)))
            for number, layer in enumerate(layers)
            for stage, hook in watcher.hooks
        ]
        for layer, own in hooks:
            insort(layer.hooks, own, key=lambda x: x[0])
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)
            for layer, own in hooks:
                layer.hooks.remove(own)
            if not self._watchers:
                self._histories.clear()  # which hold activations

    def entered(self, module: nn.Module, given: tuple[Any, ...], options: dict[str, Any]) -> None:
        tell_own_cache(module, given, options)
        if not self._watchers or not self._hearing():
            return
        history = self._history()
        if history.run is None or history.run.opener is module:  # Ctrl-C leaves a run open
            history.run = self._new_run(module)
            if not self._models.are_on_our_back_end():  # Whisper leaves it to time its tokens
                self._models.switch()
        history.run.note(module, given, options)
        self._models.keep_all_tokens(module, options)

    def left(self, module: nn.Module, _: object, outputs: Any) -> None:
        history = self._histories.get(this_thread.caller) if self._watchers else None
        if history is None or (run := history.run) is None:
            return
        if run.opener is module:
            history.run = history.latest = None
            history.self_attention = None if module is self._model else history.self_attention
        if outputs is None:  # it raised
            return
        self._models.require_attended(module, run, self._layers)
        if run.opener is not module:
            return
        self._models.require_none_missed()
        if run.was_compiled and not is_dynamo_compiling() and self._models.are_checkpointing():
            for x in torch_internals.leaves(outputs):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(partial(self._require_open, self._hearing()))
        for watcher in self._hearing():
            watcher.after_run(run)

    def _hearing(self) -> list[Watcher]:
        caller = this_thread.caller
        return [x for x in tuple(self._watchers) if x.hears(caller)]

    def _history(self) -> _History:
        if this_thread.caller not in self._histories:
            self._histories[this_thread.caller] = _History()
        return self._histories[this_thread.caller]

    def _new_run(self, opener: nn.Module | None) -> Run:
        return Run(opener, this_thread.caller, len(self._layers), self.statement())

    def _on_call(
        self, watcher: Watcher, hook: Hook, number: int, activations: Activations
    ) -> Edit | None:
        caller = this_thread.caller
        if not watcher.hears(caller):
            return None
        history = self._history()
        call = history.latest  # which an earlier hook may have had
        if call is None or call.activations.arguments is not activations.arguments:
            call = history.latest = self._new_call(history, number, activations)
        edit = hook(AttentionCall(number, call.depth, activations, call.layout, call.run))
        if call.run.opener is None:
            watcher.after_run(call.run)
        return edit

    def _new_call(self, history: _History, number: int, activations: Activations) -> AttentionCall:
        run, layer = history.run or self._new_run(None), self._layers[number]
        depth, kinds, before = run.calls[number], layer.kinds_by_depth, history.self_attention
        run.calls[number] += 1
        run.was_compiled = run.was_compiled or is_dynamo_compiling()
        kind = kinds[depth] if depth < len(kinds) else layer.kind
        layout = TokenLayout(activations.arguments, kind, run, (number, depth), history.ends)
        if layout.is_self_attention:
            history.self_attention = layout
        elif before and (before.batch, before.query_count) == (layout.batch, layout.query_count):
            shares = layer.shares_queries
            if before.kind == "decoder" if shares is None else shares:
                layout.same_queries = before
        return AttentionCall(number, depth, activations, layout, run)

    def _require_open(self, watchers: list[Watcher], _: Tensor) -> None:
        """Compiled layers keep no log of their edits for a checkpoint to apply again."""
        if not all(x in self._watchers for x in watchers):
            raise NotImplementedError(
                "with compiled layers and checkpointing, backward must run inside the with block"
            )
