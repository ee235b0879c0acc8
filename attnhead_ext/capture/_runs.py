"""One forward pass of a model: who makes it, and what its arguments state about its tokens."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Who runs the model: a thread's number, and a level. That is 0 for the user's runs, and rises with
# each hidden run, which we make for a source, a scan or importance.
Caller = tuple[int, int]
UNHEARD = -1  # the level of a run that no session sees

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


class _RunsOfThread(threading.local):
    generation: Generation | None = None

    def __init__(self) -> None:
        self.caller: Caller = (threading.get_ident(), 0)


this_thread = _RunsOfThread()


def is_users(caller: Caller) -> bool:
    return caller[1] == 0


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


class Run:
    """Of the whole model, or of a part that was called alone."""

    def __init__(self, opener: nn.Module | None, caller: Caller, layers: int) -> None:
        self.opener, self.caller = opener, caller
        self.calls = [0] * layers  # how often each has attended
        self.was_compiled = False
        self.padding: Padding | None = None
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # the whole model's
        # From a transformers model's arguments, each [batch, tokens].
        self.decoder_labels: Tensor | None = None  # if they are all that shows its padding
        self.position_ids: Tensor | None = None

    def note(self, module: nn.Module, options: Mapping[str, Any]) -> None:
        """As a module starts: what transformers' arguments say, and no back end is told."""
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
        if callable(self.padding):
            if self.arguments is None:
                raise NotImplementedError(
                    "padding was given as a function of the model's arguments, but only a part of "
                    "the model was called. Give it as a tensor"
                )
            self.padding = checked_padding(self.padding(*self.arguments[0], **self.arguments[1]))
        if isinstance(self.padding, Mapping):
            return self.padding.get(kind or "")
        return self.padding


def checked_padding(padding: Any) -> StatedPadding:
    by_kind = padding if isinstance(padding, Mapping) else {"encoder": padding}
    if others := by_kind.keys() - {"encoder", "decoder"}:
        raise ValueError(f"padding has the key {others.pop()!r}, not 'encoder' or 'decoder'")
    for x in by_kind.values():
        is_mask = isinstance(x, Tensor) and x.dtype == torch.bool and x.ndim == 2
        if not (is_mask or x is False):
            what = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else repr(x)[:40]
            raise TypeError(
                f"padding is {what}, and must be a boolean [batch, tokens] that is True for "
                "padding, or False if there is none"
            )
    return padding  # type: ignore[no-any-return]
