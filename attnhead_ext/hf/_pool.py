"""The pages of one layer's cache, which its copies share."""

import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from attnhead_ext.spec import PAGE_STEP

PAGE = PAGE_STEP  # tokens. Each KV head leaves half a page unused, so they are small
# The pool grows by this part of itself. That bounds both the unused memory, and how often a token
# is moved on average.
_GROWTH = 16


class Tokens(NamedTuple):
    """All have the same first dimensions."""

    k: Tensor  # [..., dim]
    v: Tensor  # [..., value dim]
    positions: Tensor  # int32: where each stands among the tokens that the model has seen
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens._make([x if x is None else change(x) for x in self])

    def in_int8(self) -> "Tokens":
        (k, k_scales), (v, v_scales) = _rounded(self.k), _rounded(self.v)
        return Tokens(k, v, self.positions, k_scales, v_scales)


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's largest element becomes 127 or -127."""
    x = x.float()
    scales = (x.abs().amax(-1) / 127).clamp_(min=torch.finfo(x.dtype).tiny)
    return (x / scales.unsqueeze(-1)).round_().to(torch.int8), scales


def sent_to(device: torch.device, numbers: Sequence[Any]) -> Tensor:
    """From pinned memory, the host need not wait for the copy."""
    pins = device.type == "cuda"
    on_host = torch.tensor(numbers, dtype=torch.long, device="cpu", pin_memory=pins)
    return on_host.to(device, non_blocking=True)


class Owner(Protocol):
    rows: list[list[int]]  # the pages that it uses

    def renumber(self, new_numbers: dict[int, int]) -> None: ...


class Pool:
    """A page is free once no living owner lists it. Hold `lock` to use the pool or an owner."""

    _free: list[int]  # some of the free pages; the others are found when these run out

    def __init__(self, like: Tokens) -> None:
        """`like` is [tokens, ...]."""
        self.__setstate__({"pages": like.map(lambda x: x.new_empty(0, 1, PAGE, *x.shape[1:]))})

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.pages if x is not None)

    def take(self, count: int) -> list[int]:
        """The caller must list these pages before it takes more."""
        if count > len(self._free):
            used, size = set(self._used()), len(self.pages.k)
            if size - len(used) < count + len(used) // (2 * _GROWTH):
                size = len(used) + count + len(used) // _GROWTH
                self._hold(self.pages.map(lambda x: _grown(x, size)))
            self._free = [page for page in reversed(range(size)) if page not in used]
        return [self._free.pop() for _ in range(count)]

    def trim(self) -> None:
        """Gives the free pages' memory back, if there are more than growth leaves."""
        used = list(dict.fromkeys(self._used()))
        if len(self.pages.k) - len(used) > 2 * len(used) // _GROWTH:
            order = sent_to(self.pages.k.device, used)
            self._hold(self.pages.map(lambda x: x.index_select(0, order)))
            self._free = []
            new_numbers = {page: number for number, page in enumerate(used)}
            for owner in self.owners:
                owner.renumber(new_numbers)

    def write(self, slots: Tensor, tokens: Tokens) -> None:
        """A slot's number is its page's times PAGE, plus its place there."""
        for stored, new in zip(self._slots, tokens, strict=True):
            if stored is not None and new is not None:
                stored.index_copy_(0, slots, new)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        source, target = sent_to(self.pages.k.device, [sources, targets])
        self.pages.map(lambda x: x.index_copy_(0, target, x.index_select(0, source)))

    def _used(self) -> "chain[int]":
        return chain.from_iterable(row for owner in self.owners for row in owner.rows)

    def _hold(self, pages: Tokens) -> None:
        self.pages = pages  # [pages, 1, PAGE, ...], as a Problem takes them
        self._slots = pages.map(lambda x: x.flatten(0, 2))

    def __getstate__(self) -> dict[str, Any]:
        return {"pages": self.pages}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._hold(state["pages"])
        self._free = []
        self.owners: WeakSet[Owner] = WeakSet()
        self.lock = threading.RLock()


def _grown(pages: Tensor, size: int) -> Tensor:
    grown = pages.new_empty(size, *pages.shape[1:])
    grown[: len(pages)] = pages
    return grown
