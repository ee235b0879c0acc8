"""Which pages hold the tokens of each KV head of each sequence, in one layer of one cache.

The host keeps the books, and only sends numbers to the device, so that it never waits for one.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.hf._pool import PAGE, Pool, Tokens, sent_to


class PageTable:
    """A row is one KV head of one sequence. Hold the pool's lock, in inference mode, to use it."""

    def __init__(
        self, pool: Pool, kv_heads: int, rows: list[list[int]], lengths: list[int]
    ) -> None:
        self.pool, self.kv_heads, self.rows, self.lengths = pool, kv_heads, rows, lengths
        self._shares_last_pages = True  # with a copy, maybe, so they are not to be written
        self._sent_rows: Tensor | None = None  # int32 [rows, room for pages]
        self._sent_lengths: Tensor | None = None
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
        if self._sent_lengths is None:
            self._sent_lengths = sent_to(self.device, self.lengths)
        table = self._table().view(self.batch, self.kv_heads, -1)
        k, v, _, k_scales, v_scales = self.pool.pages
        lengths = self._sent_lengths.view(self.batch, self.kv_heads)
        return spec.Pages(k, v, table, lengths, k_scales, v_scales)

    def positions(self) -> Tensor:
        """[batch, kv heads, keys]. Past a row's length they are anything."""
        pool, table = self.pool.pages, self.pages().page_table
        return spec.read_pages(pool.positions, None, table, torch.long)

    def selected(self, sequences: Sequence[int]) -> "PageTable":
        """A table of these sequences, which shares their pages."""
        chosen = [x * self.kv_heads + head for x in sequences for head in range(self.kv_heads)]
        rows, lengths = [self.rows[x].copy() for x in chosen], [self.lengths[x] for x in chosen]
        table = PageTable(self.pool, self.kv_heads, rows, lengths)
        if self._sent_rows is not None:
            table._sent_rows = self._sent_rows.index_select(0, sent_to(self.device, chosen))
        self._shares_last_pages = True
        return table

    def append(self, tokens: Tokens, count: int, chosen: Tensor | None = None) -> None:
        """`tokens` has `count` for each row in turn. To keep only the `chosen`, the host waits."""
        before = self.lengths
        counts = [count] * len(before) if chosen is None else chosen.sum(1).tolist()
        self._lengthen(counts)
        if count == 1 and chosen is None:
            slots = [x[-1] * PAGE + n % PAGE for x, n in zip(self.rows, before, strict=True)]
            return self.pool.write(sent_to(self.device, slots), tokens)
        steps = torch.arange(count, device=self.device) if chosen is None else chosen.cumsum(1) - 1
        keys = (sent_to(self.device, before)[:, None] + steps).clamp_(min=0)
        places = (self._table().gather(1, keys // PAGE).long() * PAGE + keys % PAGE).flatten()
        if chosen is not None:
            kept = chosen.flatten().nonzero()[:, 0]
            places, tokens = places[kept], tokens.map(lambda x: x[kept])
        self.pool.write(places, tokens)

    def remove_last(self, count: int) -> None:
        self.lengths, self._sent_lengths = [length - count for length in self.lengths], None
        for pages, length in zip(self.rows, self.lengths, strict=True):
            del pages[-(-length // PAGE) :]
        self._shares_last_pages = True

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

    def _lengthen(self, counts: list[int]) -> None:
        """Afterwards, each row has pages of its own for so many more tokens."""
        lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        if self._shares_last_pages:
            self._copy_last_pages()
        short = [row for row, pages in enumerate(self.rows) if lengths[row] > len(pages) * PAGE]
        if short:
            had = {row: len(self.rows[row]) for row in short}
            needs = {row: -(-lengths[row] // PAGE) - had[row] for row in short}
            new = iter(self.pool.take(sum(needs.values())))
            for row, count in needs.items():
                self.rows[row] += islice(new, count)
            self._send_entries(had)
        self.lengths, self._sent_lengths = lengths, None

    def _copy_last_pages(self) -> None:
        if partial := [row for row, length in enumerate(self.lengths) if length % PAGE]:
            copies = self.pool.take(len(partial))
            self.pool.copy_pages([self.rows[row][-1] for row in partial], copies)
            for row, page in zip(partial, copies, strict=True):
                self.rows[row][-1] = page
            self._send_entries({row: len(self.rows[row]) - 1 for row in partial})
        self._shares_last_pages = False

    def _send_entries(self, changed_from: dict[int, int]) -> None:
        if self._sent_rows is None:
            return
        room, places, pages = self._sent_rows.shape[1], list[int](), list[int]()
        for row, first in changed_from.items():
            if len(self.rows[row]) > room:
                self._sent_rows = None
                return
            places += range(row * room + first, row * room + len(self.rows[row]))
            pages += self.rows[row][first:]
        where, numbers = sent_to(self.device, [places, pages])
        self._sent_rows.view(-1).index_copy_(0, where, numbers.int())

    def _table(self) -> Tensor:
        if self._sent_rows is None:
            room = max(map(len, self.rows), default=0) * 9 // 8 + 1
            padded = [pages + [0] * (room - len(pages)) for pages in self.rows]
            self._sent_rows = sent_to(self.device, padded).int()
        return self._sent_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return PageTable, (self.pool, self.kv_heads, self.rows, self.lengths)
