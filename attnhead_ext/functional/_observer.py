"""Lets an attached model see the calls that its own thread makes of our functions and modules."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhead_ext.spec import Problem


class AboutKeys(NamedTuple):
    """What MultiheadAttention knows of them, and a Problem does not say."""

    added: int = 0  # so many at the end are no tokens
    padding: Tensor | None = None  # its key_padding_mask


_NOTHING_KNOWN = AboutKeys()


class Observer:
    def needed(self, problem: Problem) -> Problem:
        """What must be computed of the next call. `attended` then gets that, and makes it whole."""
        return problem

    def attended(self, problem: Problem, out: Tensor, keys: AboutKeys) -> Tensor:
        """Returns what takes the place of `out`."""
        return out

    def patterns(self, computed: Tensor) -> Tensor:
        """What takes the place of the patterns of the call that `attended` has just had."""
        return computed

    def aggregated(self) -> None:
        """`aggregate_values` was called."""


class _ObserverOfThread(threading.local):
    observer: Observer | None = None


_thread = _ObserverOfThread()


def current_observer() -> Observer | None:
    return None if is_dynamo_compiling() else _thread.observer


def observed(problem: Problem, out: Tensor, keys: AboutKeys = _NOTHING_KNOWN) -> Tensor:
    observer = current_observer()
    return out if observer is None else observer.attended(problem, out, keys)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    outer, _thread.observer = _thread.observer, observer
    try:
        yield
    finally:
        _thread.observer = outer
