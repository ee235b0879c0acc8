"""One layer of a cache: which tokens each KV head keeps, and which it lets go."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from attnhead_ext import autograd, spec
from attnhead_ext.caches._cache_plan import CachePlan
from attnhead_ext.caches._channels import Channels
from attnhead_ext.caches._page_table import MaskView, PageTable
from attnhead_ext.caches._pool import PAGE, Pool, sent_to
from attnhead_ext.capture import BackendArguments, current_generation
from attnhead_ext.compat import stored
from attnhead_ext.spec import Append

_LONGEST_DRAFT = 256  # tokens that stay past a window while generation may take some back


def require_whole_copies(own: int, batch: int) -> None:
    """Only generate shows which sequence each row goes on from."""
    if batch % own != 0 or (own not in (1, batch) and current_generation() is None):
        raise ValueError(
            f"the cache has {own} sequences, but the input has {batch}. To go on from each "
            "several times, first call batch_repeat_interleave"
        )


@stored
class CacheLayer(CacheLayerMixin):
    """Tokens are stored when they reach the back end, which alone knows the mask."""

    # Each head's window, and the same on the device.
    sent_windows: tuple[list[tuple[int, int]], Tensor] | None = None
    channels: Channels | None = None  # in int8; format 2 has none
    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, plan: CachePlan) -> None:
        super().__init__()
        self.plan, self.record_past = plan, False
        self.reset()

    def reset(self) -> None:
        self.table: PageTable | None = None
        self.seen = 0  # tokens, with those that were dropped
        self.shortest = 0  # a crop to fewer tokens would need dropped ones
        self.is_scattered = False  # compression has left gaps anywhere
        self.padding: list[int] = []  # of each sequence: how many tokens were never stored
        self.kv_of_head: list[int] = []
        # How many of the latest tokens each KV head sees, or None for all, and how many first ones.
        self.reaches: list[int | None] = []
        self.keep_first = 0
        self.is_initialized, self.sent_windows, self.channels = False, None, None

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("this model updates one layer of its cache by itself")

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Left to `prepare`."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    @contextmanager
    def using_table(self) -> Iterator[PageTable]:
        """In inference mode, its tensors can be written whichever mode they were made in."""
        assert self.table is not None
        with self.table.pool.lock, torch.inference_mode():
            yield self.table

    def prepare(self, call: BackendArguments, real: Tensor | None = None) -> None:
        """Makes ready for the call's sequences, or refuses them. `real` may say their padding."""
        if self.table is None:
            self._start(call, call.real_queries(0).real if real is None else real)
        assert self.table is not None
        batch, own = len(call.k), self.table.batch
        if (call.k.dtype, call.k.device) != (self.dtype, self.table.device):
            raise ValueError(
                f"the cache holds keys of {self.dtype} on {self.table.device}, but the model now "
                f"makes {call.k.dtype} on {call.k.device}"
            )
        require_whole_copies(own, batch)
        self._learn_window(call.model_window)
        if batch != own:  # as generate repeats its input for beams and samples
            self.select([row * own // batch for row in range(batch)])

    def _learn_window(self, window: int | None) -> None:
        """A prompt with a picture may have come with a dense mask, which does not show it."""
        if window is not None and self.plan.whole is None and not any(self.reaches):
            self.reaches = [window] * len(self.reaches)

    @property
    def has_gaps(self) -> bool:
        """Whether any token's index differs from its position."""
        assert self.table is not None
        return min(self.table.lengths) < self.seen

    def appending(self, k: Tensor, v: Tensor, view: MaskView | None = None) -> Append:
        """See PageTable.appending. Hold the pool's lock until `appended`."""
        assert self.table is not None
        return self.table.appending(k, v, self.seen, view)

    def appended(self, given: Append) -> None:
        assert self.table is not None
        self.table.appended(given)
        self.seen += given.new_k.shape[2]

    def append(self, k: Tensor, v: Tensor) -> None:
        autograd.append(given := self.appending(k, v))
        self.appended(given)

    def _append_chosen(self, k: Tensor, v: Tensor, chosen: Tensor) -> None:
        with self.using_table() as table:
            table.append_chosen(k, v, self.seen, chosen)
        self.seen += k.shape[2]

    def append_without_padding(self, k: Tensor, v: Tensor, real: Tensor) -> None:
        """`real` is [batch, tokens]. The host waits for its count."""
        has_begun = sent_to(k.device, [count < self.seen for count in self.padding]).bool()
        is_inside = ~real & ((real.cumsum(1) > 0) | has_begun[:, None])
        *skipped, leaves_gap = torch.cat([(~real).sum(1), is_inside.any()[None]]).tolist()
        self._append_chosen(k, v, real[:, None].expand(k.shape[:3]))
        self.padding = [before + more for before, more in zip(self.padding, skipped, strict=True)]
        self.shortest = self.seen if leaves_gap else max(self.shortest, *self.padding)
        self.is_scattered |= bool(leaves_gap)

    def fill(self, call: BackendArguments, kept: Tensor, real: Tensor) -> None:
        """Starts with the call's first tokens, of which only the `kept` are stored.

        Those are [batch, kv heads, tokens], and `real` is [batch, tokens].
        """
        tokens = kept.shape[-1]
        k, v = call.k[:, :, :tokens], call.v[:, :, :tokens]
        kept, real = kept.to(k.device), real.to(k.device)
        self.prepare(replace(call, k=k, v=v), real)
        self._append_chosen(k if self.channels is None else self.channels.levelled(k), v, kept)
        self.padding, self.is_scattered = (~real).sum(1).tolist(), True
        self.shortest = tokens - int(kept.flatten(0, 1).all(0).flip(0).cumprod(0).sum())
        if (window := call.model_window) is not None and tokens >= window:
            self.shortest = tokens  # an earlier query would see keys that have left the window

    def drop_unseen(self) -> None:
        """Lets go of the pages that no later query can see."""
        if not any(self.reaches):
            return
        first, spare = -(-self.keep_first // PAGE), _LONGEST_DRAFT * self.record_past
        with self.using_table() as table:
            counts = {}
            for row, length in enumerate(table.lengths):
                if (reach := self.reaches[row % table.kv_heads]) is None:
                    continue
                unseen = length - first * PAGE - (reach - 1)
                if (count := (unseen - spare) // PAGE) > 0:
                    counts[row] = count
                    self.shortest = max(self.shortest, self.seen - unseen + count * PAGE)
            if counts:
                table.remove_pages(first, counts)

    def trim(self) -> None:
        if self.table is not None:
            with self.using_table() as table:
                table.pool.trim()

    def select(self, sequences: Sequence[int]) -> None:
        if self.table is not None:
            with self.using_table() as table:
                self.table = table.selected(sequences)
            self.padding = [self.padding[index] for index in sequences]
            if self.channels is not None:
                self.channels = self.channels.selected(sent_to(table.device, sequences))

    def remove_last(self, count: int) -> None:
        self.seen -= count
        if self.table is not None:
            with self.using_table() as table:
                table.remove_last(count)

    def copied(self) -> "CacheLayer":
        self.trim()  # of what earlier copies left behind
        layer = copy.copy(self)
        layer.select(range(len(self.padding)))
        return layer

    def by_position(self) -> tuple[Tensor, Tensor, Tensor]:
        """K, V, and which of their tokens are held, [batch, kv heads, tokens]."""
        seen, table = self.seen, self.table
        assert table is not None
        with table.pool.lock:
            pages, positions = table.pages(), table.positions()
            read = [
                spec.read_pages(x, scales, pages.page_table, self.dtype)
                for x, scales in ((pages.k, pages.k_scales), (pages.v, pages.v_scales))
            ]
        read[0] = read[0] if self.channels is None else self.channels.restored(read[0])
        used = torch.arange(positions.shape[2], device=table.device) < pages.kv_lengths[..., None]
        places = positions.where(used, seen)[..., None]  # one more place takes the unused slots
        k, v, held = (
            x.new_zeros(*x.shape[:2], seen + 1, x.shape[3]).scatter(2, places.expand_as(x), x)
            for x in (*read, used[..., None])
        )
        return k[:, :, :seen], v[:, :, :seen], held[:, :, :seen, 0]

    def whole_keys_and_values(self) -> tuple[Tensor | None, Tensor | None]:
        if self.table is None:
            return None, None
        if self.has_gaps or any(x and x < self.seen for x in self.reaches):
            raise NotImplementedError(
                "this cache's heads have dropped tokens, so its K and V are no whole tensors"
            )
        return self.by_position()[:2]

    def shares(self) -> Tensor:
        """[heads]: of the tokens seen, the share that each head still has, over the batch."""
        tokens = sum(self.seen - count for count in self.padding)
        if self.table is None or tokens == 0:
            return torch.ones(len(self.plan.heads), device="cpu")
        lengths = torch.tensor(self.table.lengths, device="cpu").view(-1, self.table.kv_heads)
        most = [self.seen if x is None else x + self.keep_first for x in self.reaches]
        return (lengths.minimum(lengths.new_tensor(most)).sum(0) / tokens)[self.kv_of_head]

    def _start(self, call: BackendArguments, real: Tensor) -> None:
        plan, (batch, kv_heads, _, _) = self.plan, call.k.shape
        if plan.is_sliding and call.visible.causal and call.model_window is None:
            raise NotImplementedError(
                "this model's window is not in its mask, but only in the cache that it makes itself"
            )
        self.kv_of_head, self.dtype = call.kv_head_of_each(), call.k.dtype
        self.reaches = [window := call.model_window] * kv_heads
        if plan.whole is not None and (window is None or plan.window < window):
            whole = {self.kv_of_head[place] for place in plan.whole}
            self.reaches = [window if x in whole else plan.window for x in range(kv_heads)]
            self.keep_first = plan.keep_first if len(whole) < kv_heads else 0
        if plan.in_int8:
            may_shift = call.softcap is None and call.sinks is None
            self.channels = Channels.of(call.k, real, self.kv_of_head, may_shift, plan.rotary_share)
        with torch.inference_mode():
            pool = Pool(call.k, call.v, plan.in_int8)
        rows = range(batch * kv_heads)
        self.table = PageTable(pool, kv_heads, [[] for _ in rows], [0 for _ in rows])
        self.padding, self.is_initialized = [0] * batch, True
