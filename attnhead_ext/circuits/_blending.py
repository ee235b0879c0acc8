"""Inputs between two others, for integrated gradients.

Tokens are blended as the rows that they look up in an embedding, and all else as float arguments.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attnhead_ext.capture import Arguments


class _OnEmbeddings(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return self._change(result) if func is functional.embedding else result


class Blender:
    def __init__(self, inputs: Arguments, source: Arguments) -> None:
        self._inputs, self._source = inputs, source
        self._embeddings: list[Tensor] = []  # the source's, in the order of their look-ups
        self.has_blended = False

    def noting(self) -> TorchFunctionMode:
        """For the source's run."""

        def note(rows: Tensor) -> Tensor:
            self._embeddings.append(rows.clone())
            return rows

        return _OnEmbeddings(note)

    @contextmanager
    def at(self, share: float) -> Iterator[Arguments]:
        """For one run, on the arguments that this gives. `share` is the source's."""
        given, embeddings = self._inputs, iter(self._embeddings)
        named = {name: self._source.named.get(name, x) for name, x in given.named.items()}
        others = iter(self._source._replace(named=named).tensors())
        with _OnEmbeddings(lambda x: self._blended(x, next(embeddings, None), share)):
            yield given.with_tensors(lambda x: self._blended(x, next(others, None), share))

    def _blended(self, own: Tensor, other: Tensor | None, share: float) -> Tensor:
        if not own.is_floating_point():
            return own
        if other is None or other.shape != own.shape:
            raise ValueError("inputs and source do not line up: their arguments differ in form")
        is_same = own == other  # as where a mask is -inf in both
        self.has_blended |= not is_same.all()
        return own.where(is_same, torch.lerp(own, other.to(own), share))
