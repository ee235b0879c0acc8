"""The pages of one layer's cache, which its copies share."""

import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from attnhead_ext.compat import stored
from attnhead_ext.spec import PAGE_STEP

PAGE = PAGE_STEP  # tokens. Each KV head leaves half a page unused, so they are small
# The pool grows by this part of itself. That bounds both the unused memory, and how often a token
# is moved on average.
_GROWTH = 16


@stored
class Tokens(NamedTuple):
    """All have the same first dimensions."""

    k: Tensor  # [..., dim]
    v: Tensor  # [..., value dim]
    positions: Tensor  # int32: where each stands among the tokens that the model has seen
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens._make([x if x is None else change(x) for x in self])


def sent_to(
    device: torch.device, numbers: Sequence[Any], dtype: torch.dtype = torch.long
) -> Tensor:
    """From pinned memory, the host need not wait for the copy."""
    pins = device.type == "cuda"
    on_host = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=pins)
    return on_host.to(device, non_blocking=True)


class Owner(Protocol):
    rows: list[list[int]]  # the pages that it uses

    def renumber(self, new_numbers: dict[int, int]) -> None: ...


@stored
class Pool:
    """A page is free once no living owner lists it. Hold `lock` to use the pool or an owner."""

    pages: Tokens  # [pages, 1, PAGE, ...], as a Problem takes them
    _free: list[int]  # some of the free pages; the others are found when these run out

    def __init__(self, k: Tensor, v: Tensor, in_int8: bool) -> None:
        """It starts empty, for tokens like those of `k` and `v`."""

        def no_pages(*dims: int, dtype: torch.dtype) -> Tensor:
            return k.new_empty(0, 1, PAGE, *dims, dtype=dtype)

        dtype = torch.int8 if in_int8 else k.dtype
        k_pages, v_pages = (no_pages(x.shape[-1], dtype=dtype) for x in (k, v))
        scales = [no_pages(dtype=torch.float32) for _ in "kv" if in_int8]
        self.__setstate__({"pages": Tokens(k_pages, v_pages, no_pages(dtype=torch.int32), *scales)})

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.pages if x is not None)

    def take(self, count: int) -> list[int]:
        """The caller must list these pages before it takes more."""
        if count > len(self._free):
            used, size = set(self._used()), len(self.pages.k)
            if size - len(used) < count + len(used) // (2 * _GROWTH):
                size = len(used) + count + len(used) // _GROWTH
                self.pages = self.pages.map(lambda x: _grown(x, size))
            self._free = [page for page in reversed(range(size)) if page not in used]
        return [self._free.pop() for _ in range(count)]

    def trim(self) -> None:
        """Gives the free pages' memory back, if there are more than growth leaves."""
        used = list(dict.fromkeys(self._used()))
        if len(self.pages.k) - len(used) > 2 * len(used) // _GROWTH:
            order = sent_to(self.pages.k.device, used)
            self.pages = self.pages.map(lambda x: x.index_select(0, order))
            self._free = []
            new_numbers = {page: number for number, page in enumerate(used)}
            for owner in self.owners:
                owner.renumber(new_numbers)

    def with_only(self, filled: dict[int, int]) -> "Pool":
        """A new pool of these pages, each with so many of its tokens, and zeros after them."""
        pages, counts = sent_to(self.pages.k.device, [[*filled], [*filled.values()]])
        is_unused = (torch.arange(PAGE, device=pages.device) >= counts[:, None])[:, None]

        def own(x: Tensor) -> Tensor:
            return x.index_select(0, pages).masked_fill_(
                is_unused[(..., *[None] * (x.ndim - 3))], 0
            )

        pool = Pool.__new__(Pool)
        pool.__setstate__({"pages": self.pages.map(own)})
        return pool

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        source, target = sent_to(self.pages.k.device, [sources, targets])
        self.pages.map(lambda x: x.index_copy_(0, target, x.index_select(0, source)))

    def _used(self) -> "chain[int]":
        return chain.from_iterable(row for owner in self.owners for row in owner.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"pages": self.pages}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.pages = state["pages"]
        self._free = []
        self.owners: WeakSet[Owner] = WeakSet()
        self.lock = threading.RLock()


def _grown(pages: Tensor, size: int) -> Tensor:
    grown = pages.new_empty(size, *pages.shape[1:])
    grown[: len(pages)] = pages
    return grown
