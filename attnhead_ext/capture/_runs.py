"""One forward pass of a model: who makes it, and what its arguments state about its tokens."""

import inspect
import reprlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Who runs the model: a thread's number, and a level. That is 0 for the user's runs, and rises with
# each hidden run, which we make for a source, a scan or importance.
Caller = tuple[int, int]
UNHEARD = -1  # the level of a run that no session of the user's sees

# What the user says is padding: [batch, tokens], or False for none, or either by kind of layer.
StatedPadding = Tensor | bool | Mapping[str, Tensor | bool]
Padding = StatedPadding | Callable[..., StatedPadding]  # which takes the model's arguments


@dataclass(frozen=True, eq=False)
class Generation:
    """What one call of `generate` was asked to do."""

    model: nn.Module
    caller: Caller
    given: int | None  # how many tokens it was handed, if they are those that it goes on from
    prompt: int | None  # the same with those that are in its cache already
    is_in_chunks: bool
    has_drafts: bool
    uses_cache: bool
    rows: int | None  # how many sequences it was handed
    ids: Tensor | None  # their tokens, unless those were embeddings
    real: Tensor | None  # its attention_mask
    own_cache: object | None  # one of ours, if every run of the model is to get that


class _RunsOfThread(threading.local):
    generation: Generation | None = None

    def __init__(self) -> None:
        self.caller: Caller = (threading.get_ident(), 0)


this_thread = _RunsOfThread()


def is_users(caller: Caller) -> bool:
    return caller[1] == 0


def is_heard(caller: Caller) -> bool:
    return caller[1] != UNHEARD


@contextmanager
def hidden(unheard: bool = False) -> Iterator[Caller]:
    number, level = outer = this_thread.caller
    this_thread.caller = (number, UNHEARD if unheard else level + 1)
    try:
        yield this_thread.caller
    finally:
        this_thread.caller = outer


def in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """For a module hook of a hidden run. Other threads may be running the model meanwhile."""
    thread = threading.get_ident()
    return lambda *given: hook(*given) if threading.get_ident() == thread else None


class PaddingStatement:
    """One block of `Heads.padding`."""

    def __init__(self, padding: Padding, model: nn.Module, kinds: Collection[str | None]) -> None:
        self.padding, self.model, self.thread = padding, model, threading.get_ident()
        self._kinds = {"encoder", "decoder"} & (
            {"encoder", "decoder"} if None in kinds else {*kinds}
        )
        if not callable(padding):
            self._checked(padding)

    def for_run(self, arguments: tuple[Any, Any] | None) -> StatedPadding:
        """`arguments` are the model's, if it was called itself."""
        if not callable(self.padding):
            return self.padding
        if arguments is None:
            raise NotImplementedError(
                "padding was given as a function of the model's arguments, but this run or this "
                "view is of only a part of the model. Give it as a tensor"
            )
        given = inspect.signature(self.model.forward).bind(*arguments[0], **arguments[1])
        return self._checked(self.padding(*given.args, **given.kwargs))

    def _checked(self, padding: Any) -> StatedPadding:
        if isinstance(padding, Mapping) and (others := padding.keys() - self._kinds):
            raise ValueError(
                f"padding has the key {others.pop()!r}, and the model's self-attention is of the "
                f"kinds {sorted(self._kinds)}"
            )
        for x in padding.values() if isinstance(padding, Mapping) else [padding]:
            is_tensor = isinstance(x, Tensor)
            if not (x is False or (is_tensor and x.dtype == torch.bool and x.ndim == 2)):
                what = f"{x.dtype} of shape {list(x.shape)}" if is_tensor else reprlib.repr(x)
                raise TypeError(
                    f"padding is {what}, and must be a boolean [batch, tokens] that is True for "
                    "padding, or False if there is none"
                )
        return padding  # type: ignore[no-any-return]


class Run:
    """Of the whole model, or of a part that was called alone."""

    def __init__(
        self,
        opener: nn.Module | None,
        caller: Caller,
        layers: int,
        statement: PaddingStatement | None,
    ) -> None:
        self.opener, self.caller = opener, caller
        self.calls = [0] * layers  # how often each has attended
        self.was_compiled = False
        self._statement = statement
        self._padding: StatedPadding | None = None
        self._arguments: tuple[Any, Any] | None = None  # of the model that the statement is about
        # From a transformers model's arguments, each [batch, tokens].
        self.decoder_labels: Tensor | None = None  # if they are all that shows its padding
        self.position_ids: Tensor | None = None

    def note(self, module: nn.Module, given: tuple[Any, ...], options: dict[str, Any]) -> None:
        """As a module starts: what its arguments say, and attention is not told."""
        if self._statement is not None and module is self._statement.model:
            self._arguments, self._padding = (given, options), None
        labels, positions = options.get("labels"), options.get("position_ids")
        if module is self.opener and positions is not None and hasattr(module, "main_input_name"):
            self.position_ids = positions
        # An encoder-decoder makes its decoder's input of the labels, with no mask.
        if isinstance(labels, Tensor) and labels.ndim == 2:
            is_pair = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
            if is_pair and options.get("decoder_attention_mask") is None:
                self.decoder_labels = labels

    def generation(self) -> Generation | None:
        """The one that this run is a step of."""
        found = this_thread.generation
        if found is None or found.caller != self.caller:
            return None
        return found if any(x is self.opener for x in found.model.modules()) else None

    def stated_padding(self, kind: str | None) -> Tensor | bool | None:
        if self._padding is None and self._statement is not None:
            self._padding = self._statement.for_run(self._arguments)
        return (
            self._padding.get(kind or "") if isinstance(self._padding, Mapping) else self._padding
        )
