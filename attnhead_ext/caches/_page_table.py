"""Which pages hold the tokens of each KV head of each sequence, in one layer of one cache.

The host keeps the books, and only sends numbers to the device, so that it never waits for one.
"""

from collections.abc import Sequence
from itertools import islice
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.caches._pool import PAGE, Pool, sent_to
from attnhead_ext.compat import stored

_NO_ROTATION = (None, None, None, None, False, False)  # the model has turned q and K itself


class MaskView(NamedTuple):
    """Which positions a step's queries see, for a table whose rows have gaps."""

    heads: int
    key_mask: Tensor | None  # bool [batch, 1, 1, positions]
    earliest: int
    group_ends: int


@stored
class PageTable:
    """A row is one KV head of one sequence. Hold the pool's lock to use it."""

    def __init__(
        self, pool: Pool, kv_heads: int, rows: list[list[int]], lengths: list[int]
    ) -> None:
        self.pool, self.kv_heads, self.rows, self.lengths = pool, kv_heads, rows, lengths
        self._shares_last_pages = True  # with a copy, maybe, so they are not to be written
        self._free_slots = 0  # that every row is known to have, in pages of its own
        self._sent_rows: Tensor | None = None  # int32 [batch, kv heads, room for pages]
        self._sent_lengths: Tensor | None = None  # int32 [batch, kv heads]
        pool.owners.add(self)

    @property
    def device(self) -> torch.device:
        return self.pool.pages.k.device

    @property
    def batch(self) -> int:
        return len(self.rows) // self.kv_heads

    @property
    def nbytes(self) -> int:
        return self.pool.nbytes + (0 if self._sent_rows is None else self._sent_rows.nbytes)

    def pages(self) -> spec.Pages:
        k, v, _, k_scales, v_scales = self.pool.pages
        return spec.Pages(k, v, self._table(), self._lengths(), k_scales, v_scales)

    def positions(self) -> Tensor:
        """[batch, kv heads, keys]. Past a row's length they are anything."""
        pool, table = self.pool.pages, self.pages().page_table
        return spec.read_pages(pool.positions, None, table, torch.long)

    def selected(self, sequences: Sequence[int]) -> "PageTable":
        """A table of these sequences, which shares their pages."""
        chosen = [x * self.kv_heads + head for x in sequences for head in range(self.kv_heads)]
        lengths = [self.lengths[x] for x in chosen]
        rows = [self.rows[x][: -(-self.lengths[x] // PAGE)] for x in chosen]  # none that is empty
        table = PageTable(self.pool, self.kv_heads, rows, lengths)
        if self._sent_rows is not None:
            table._sent_rows = self._sent_rows.index_select(0, sent_to(self.device, sequences))
        self._shares_last_pages, self._free_slots = True, 0
        return table

    def appending(self, k: Tensor, v: Tensor, seen: int, view: MaskView | None) -> spec.Append:
        """What stores the tokens from position `seen` on, [batch, kv heads, tokens, dim].

        They have pages afterwards. They count only once `appended` is called.
        """
        if (count := k.shape[2]) > self._free_slots:
            self._reserve([count] * len(self.lengths))
        lengths = torch.empty_like(self._lengths())
        if view is None:
            return self._append(k, v, seen, lengths)
        shape = (k.shape[0], view.heads, 1, self._table().shape[2] * PAGE)
        shown = k.new_empty(shape, dtype=torch.bool)
        return self._append(k, v, seen, lengths, None, shown, *view[1:])

    def appended(self, given: spec.Append) -> None:
        count = given.new_k.shape[2]
        self.lengths, self._sent_lengths = [x + count for x in self.lengths], given.new_lengths
        self._free_slots -= count

    def append_chosen(self, k: Tensor, v: Tensor, seen: int, chosen: Tensor) -> None:
        """Stores only the `chosen`, [batch, kv heads, tokens]. The host waits for their count."""
        counts = chosen.sum(2).flatten().tolist()
        self._reserve(counts)
        autograd.append(self._append(k, v, seen, None, chosen.cumsum(2) * chosen - 1))
        self.lengths, self._sent_lengths = list(map(add, self.lengths, counts)), None
        self._free_slots = 0

    def _append(
        self, k: Tensor, v: Tensor, seen: int, lengths: Tensor | None, *rest: Any
    ) -> spec.Append:
        """`rest` has the fields from `steps` on."""
        k_pages, v_pages, positions, k_scales, v_scales = self.pool.pages
        where = (k_pages, v_pages, self._table(), self._lengths(), lengths, seen)
        return spec.Append(k, v, *where, *_NO_ROTATION, k_scales, v_scales, positions, *rest)

    def remove_last(self, count: int) -> None:
        self.lengths, self._sent_lengths = [length - count for length in self.lengths], None
        for pages, length in zip(self.rows, self.lengths, strict=True):
            del pages[-(-length // PAGE) :]
        self._shares_last_pages, self._free_slots = True, 0

    def remove_pages(self, first: int, counts: dict[int, int]) -> None:
        """Takes so many out of these rows, from entry `first` on. Later tokens move up."""
        for row, count in counts.items():
            del self.rows[row][first : first + count]
            self.lengths[row] -= count * PAGE
        self._sent_lengths = None
        self._send_entries(dict.fromkeys(counts, first))

    def renumber(self, new_numbers: dict[int, int]) -> None:
        self.rows = [[new_numbers[page] for page in pages] for pages in self.rows]
        self._sent_rows = None

    def _reserve(self, counts: list[int]) -> None:
        """Afterwards, each row has pages of its own for so many more tokens."""
        lengths = list(map(add, self.lengths, counts))
        short = [row for row, pages in enumerate(self.rows) if lengths[row] > len(pages) * PAGE]
        if short or self._shares_last_pages:
            with torch.inference_mode():  # in which tensors of either mode can be written
                self._copy_shared_pages()
                self._add_pages({row: -(-lengths[row] // PAGE) for row in short})
        self._free_slots = min(
            len(x) * PAGE - n for x, n in zip(self.rows, self.lengths, strict=True)
        )

    def _add_pages(self, totals: dict[int, int]) -> None:
        if had := {row: len(self.rows[row]) for row in totals}:
            new = iter(self.pool.take(sum(totals.values()) - sum(had.values())))
            for row, total in totals.items():
                self.rows[row] += islice(new, total - had[row])
            self._send_entries(had)

    def _copy_shared_pages(self) -> None:
        if not self._shares_last_pages:
            return
        if partial := {row: n // PAGE for row, n in enumerate(self.lengths) if n % PAGE}:
            copies = self.pool.take(len(partial))
            self.pool.copy_pages([self.rows[row][entry] for row, entry in partial.items()], copies)
            for (row, entry), page in zip(partial.items(), copies, strict=True):
                self.rows[row][entry] = page
            self._send_entries(partial)
        self._shares_last_pages = False

    def _send_entries(self, changed_from: dict[int, int]) -> None:
        if self._sent_rows is None:
            return
        room, places, pages = self._sent_rows.shape[2], list[int](), list[int]()
        for row, first in changed_from.items():
            if len(self.rows[row]) > room:
                self._sent_rows = None
                return
            places += range(row * room + first, row * room + len(self.rows[row]))
            pages += self.rows[row][first:]
        numbers = sent_to(self.device, pages, torch.int32)
        self._sent_rows.view(-1).index_copy_(0, sent_to(self.device, places), numbers)

    def _table(self) -> Tensor:
        if self._sent_rows is None:
            room = max(map(len, self.rows), default=0) * 9 // 8 + 1
            padded = [pages + [0] * (room - len(pages)) for pages in self.rows]
            self._sent_rows = sent_to(self.device, padded, torch.int32).view(
                -1, self.kv_heads, room
            )
        return self._sent_rows

    def _lengths(self) -> Tensor:
        if self._sent_lengths is None:
            sent = sent_to(self.device, self.lengths, torch.int32)
            self._sent_lengths = sent.view(-1, self.kv_heads)
        return self._sent_lengths

    def __getstate__(self) -> dict[str, Any]:
        """With a pool of only its own tokens: the shared one has its copies', and cropped ones."""
        with self.pool.lock:
            filled: dict[int, int] = {}  # by page
            for pages, length in zip(self.rows, self.lengths, strict=True):
                for entry, page in enumerate(pages):
                    filled[page] = max(filled.get(page, 0), length - entry * PAGE)
            pool, numbers = self.pool.with_only(filled), {x: at for at, x in enumerate(filled)}
        rows = [[numbers[page] for page in pages] for pages in self.rows]
        return {"pool": pool, "kv_heads": self.kv_heads, "rows": rows, "lengths": self.lengths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PageTable.__init__(self, **state)
