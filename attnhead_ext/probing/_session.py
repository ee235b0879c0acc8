"""A stretch of time in which some hooks read and change a model's heads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from attnhead_ext.capture import (
    LAST_STAGE,
    Arguments,
    Attachment,
    Caller,
    Hook,
    Run,
    evaluating,
    hidden,
    interface_of,
    preserved,
)


class Staged(NamedTuple):
    """A hook that runs before those that only look. An Intervention is one too."""

    hook: Hook
    stage: int


class Session:
    """A `with` block of the user's, or a run of our own. It ends with its hooks all gone."""

    def __init__(
        self,
        attached: Attachment,
        *hooks: Hook | Staged,
        hears: Callable[[Caller], bool] = lambda _: True,
        after_run: Callable[[Run], None] = lambda _: None,
    ) -> None:
        self.hears, self.after_run = hears, after_run
        self.hooks = [
            (getattr(x, "stage", LAST_STAGE), x.hook if isinstance(x, Staged) else x) for x in hooks
        ]
        self._watching = attached.watched_by(self)

    def __enter__(self) -> None:
        self._watching.__enter__()

    def __exit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)
        del self._watching  # which refers back to this, and so would keep the hooks' tensors


@contextmanager
def hidden_runs(attached: Attachment, *hooks: Hook | Staged) -> Iterator[None]:
    """For our own runs: in eval mode, unseen by recordings, and leaving no trace in the model.

    Ablations still apply.
    """
    with (
        preserved(attached.model),
        evaluating(attached.model),
        hidden() as caller,
        Session(attached, *hooks, hears=lambda own: own == caller),
    ):
        yield


def observe(
    attached: Attachment, arguments: Arguments, hook: Hook, model: nn.Module | None = None
) -> None:
    """One forward pass for the hook's sake, by the model or by a part of it."""
    interface = interface_of(attached.model if model is None else model)
    part, arguments = interface.for_attention_alone(arguments, [x.module for x in attached.sites])
    with torch.no_grad(), hidden_runs(attached, hook):
        arguments.given_to(part)


def is_being_edited(attached: Attachment) -> bool:
    return any(stage < LAST_STAGE for x in attached.layers for stage, _ in x.hooks)
