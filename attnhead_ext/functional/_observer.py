"""Lets an attached model see the calls that its own thread makes of our functions and modules."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhead_ext.spec import Problem


class Observer:
    def needed(self, problem: Problem) -> Problem:
        """What must be computed of the next call. `attended` then gets that, and makes it whole."""
        return problem

    def attended(self, problem: Problem, out: Tensor, added_keys: int) -> Tensor:
        """Returns what takes the place of `out`. The last `added_keys` keys are no tokens."""
        return out

    def patterns(self, computed: Tensor) -> Tensor:
        """What takes the place of the patterns of the call that `attended` has just had."""
        return computed

    def aggregated(self) -> None:
        """`aggregate_values` was called."""


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


def current_observer() -> Observer | None:
    return None if is_dynamo_compiling() else _thread.observer


def observed(problem: Problem, out: Tensor, added_keys: int = 0) -> Tensor:
    observer = current_observer()
    return out if observer is None else observer.attended(problem, out, added_keys)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    outer, _thread.observer = _thread.observer, observer
    try:
        yield
    finally:
        _thread.observer = outer
