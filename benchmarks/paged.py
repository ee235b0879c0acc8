"""Times attention over pages beside a dense cache of the same tokens, and int8 beside both."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnhead_ext as ah
from attnhead_ext._accuracy import inference_errors
from attnhead_ext._timing import time_interleaved
from command_line import markdown_table, start
from machine import read_loop

BATCH, KV_HEADS = 4, 8
DECODING_BYTES, CHUNK_KEYS = 1 << 30, 2048


class Layout(NamedTuple):
    page_size: int
    is_shuffled: bool = False  # otherwise a head's pages follow one another, as after a prefill
    in_int8: bool = False


LAYOUTS = {
    "pages of 16": Layout(16),
    "shuffled": Layout(16, is_shuffled=True),
    "256, shuffled": Layout(256, is_shuffled=True),
    "16, int8": Layout(16, in_int8=True),
}


def in_pages(cache: Tensor, layout: Layout) -> dict[str, Any]:
    """The arguments of `attention_paged`. `cache` is integers, [2, batch, kv heads, keys, dim]."""
    pages = cache.flatten(1, 3).unflatten(1, (-1, layout.page_size))
    table = torch.arange(pages.shape[1], device=cache.device)
    if layout.is_shuffled:
        order = torch.randperm(len(table), device=cache.device)
        pages, table = pages[:, order], order.argsort()
    table, scales = table.int().view(BATCH, KV_HEADS, -1), {}
    if layout.in_int8:
        scales = {
            name: pages.new_ones(pages.shape[1:3]).float() for name in ("k_scales", "v_scales")
        }
        pages = pages.to(torch.int8)
    lengths = table.new_full(table.shape[:2], cache.shape[3])
    return {
        "k_pages": pages[0],
        "v_pages": pages[1],
        "page_table": table,
        "kv_lengths": lengths,
    } | scales


def checked_calls(q: Tensor, cache: Tensor) -> list[Callable[[], object]]:
    """Dense, and then each layout."""
    calls = [partial(ah.attention, q, *cache, causal=True)]
    for layout in LAYOUTS.values():
        calls.append(partial(ah.attention_paged, q, **in_pages(cache, layout), causal=True))
    group, exact = q.shape[1] // KV_HEADS, partial(ah.reference.attention, causal=True)
    for name, call in zip(["dense", *LAYOUTS], calls, strict=True):
        inputs = [q[:1, :group], *cache[:, :1, :1]]
        if not inference_errors([call()[:1, :group]], exact, inputs)[0].passed:
            raise SystemExit(f"wrong result for {name}, with q of {list(q.shape)}")
    return [*calls]


@torch.no_grad()
def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__))
    title = (
        f"Time over a dense cache's, for {BATCH} sequences of {KV_HEADS} KV heads. One query reads "
        f"1 GiB, and a chunk {CHUNK_KEYS:,} keys."
    )
    table = markdown_table(title, "queries", "heads", "dim", *LAYOUTS, "16, of read speed")
    shapes = [*itertools.product([1], (8, 32), (64, 128)), (256, 32, 64), (256, 32, 128)]
    for queries, heads, dim in run.progress(shapes):
        keys = DECODING_BYTES // (2 * BATCH * KV_HEADS * dim * run.dtype.itemsize)
        cache = 30 * run.randn(2, 1, 1, keys if queries == 1 else CHUNK_KEYS, dim)
        cache = cache.round().clamp(-127, 127).repeat(1, BATCH, KV_HEADS, 1, 1)
        calls = checked_calls(run.randn(BATCH, heads, queries, dim) / 30, cache)
        calls.append(cache.max if cache.is_cuda else partial(read_loop, cache))
        dense, *paged, read = time_interleaved(calls, run.device, run.seconds)
        figures = [*(f"{x / dense:.2f}" for x in paged), f"{read / paged[0]:.0%}" * (queries == 1)]
        table.add_row(str(queries), str(heads), str(dim), *figures)
    run.console.print(table)


if __name__ == "__main__":
    main()
