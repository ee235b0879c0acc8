"""Attention with a user's function of the scores, which runs between our staged kernels.

It goes a block of queries at a time, and backward computes each again, so memory stays linear.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnhead_ext import autograd, spec
from attnhead_ext.functional._user_functions import Function, Probe, vectorized
from attnhead_ext.spec import CELL_KEYS, CELL_QUERIES, HIDDEN, SHOWN, Problem

_SCORES_PER_BLOCK = {"cpu": 1 << 21, "cuda": 1 << 24}  # to stay in the cache, or to fill a GPU
# Few rows leave room for several heads, which share what is computed from i and j alone.
_FEWEST_ROWS = CELL_QUERIES
# vmap's for the batch, heads, queries and keys of (score, b, h, i, j)
_IN_DIMS = [(0, *(0 if index == dim else None for index in range(4))) for dim in range(4)]


class Results(NamedTuple):
    out: Tensor
    lse: Tensor | None
    max_scores: Tensor | None


def attend_with(score_mod: Function, problem: Problem, needs_lse: bool, needs_max: bool) -> Results:
    """The problem has one batch dimension, some scores, and only a scale and a sparse mask."""
    probe = _probe(score_mod, problem)
    if not probe.result.is_floating_point():
        raise TypeError(f"score_mod returned {probe.result.dtype}, and must return a float")
    if torch.is_grad_enabled() and any(
        x.requires_grad and not seen for x, seen in probe.captured.items()
    ):
        raise NotImplementedError(
            "score_mod reads a tensor that requires a gradient under no_grad, or hands it whole to "
            "an autograd Function. Detach it, or index it first"
        )
    call = _Call(score_mod, probe.steps, [*probe.captured], problem, needs_lse, needs_max)
    # In 16 bits, a gradient that many scores add to would lose most of them.
    wide = [x.float() if x.requires_grad and x.element_size() == 2 else x for x in probe.captured]
    return Results(*_WithScoreMod.apply(call, problem.q, problem.k, problem.v, *wide))


def _probe(score_mod: Function, problem: Problem) -> Probe:
    indices = [problem.q.new_zeros((), dtype=torch.int32) for _ in range(4)]
    return Probe(
        "score_mod", score_mod, [problem.q.new_ones((), dtype=problem.arithmetic), *indices]
    )


class _Call(NamedTuple):
    score_mod: Function
    steps: list[str]  # of its probe
    captured: list[Tensor]
    problem: Problem
    needs_lse: bool
    needs_max: bool


class _Block(NamedTuple):
    queries: tuple[slice, slice, slice]  # of [batch, heads, queries]
    kv_heads: tuple[slice, slice]
    keys: slice | Tensor  # those of the cells that some of its queries see
    indices: tuple[Tensor, ...]  # b, h, i and j
    shown: Tensor | None

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> list[Tensor]:
        per_key = (x[self.kv_heads][:, :, self.keys] for x in (k, v))
        return [x.detach().to(dtype) for x in (q[self.queries], *per_key)]

    def attend(
        self, call: _Call, inputs: list[Tensor], substitutes: Mapping[Tensor, Tensor]
    ) -> Results:
        q, k, v = inputs
        with torch.autocast(q.device.type, enabled=False):
            scores = autograd.per_head_product(q, k.mT, call.problem.scale)
            if self.shown is not None and scores.requires_grad:  # it may be NaN at a hidden pair
                scores = scores.where(self.shown, 0)
            indices = map(Tensor.clone, self.indices)  # which it may change in place
            modified = vectorized(call.score_mod, _IN_DIMS, substitutes)(scores, *indices)
            logits = modified.to(scores.dtype)
            out = autograd.per_head_product(autograd.softmax(logits, self.shown), v, 1.0)
        if not (call.needs_lse or call.needs_max):
            return Results(out, None, None)
        logits = logits if self.shown is None else logits.where(self.shown, -math.inf)
        largest = logits.detach().amax(-1)
        is_blind = largest == -math.inf  # whose lse would have a gradient of NaN
        lse = (
            logits.masked_fill(is_blind[..., None], 0)
            .logsumexp(-1)
            .masked_fill(is_blind, -math.inf)
        )
        return Results(out, lse, largest)


def _blocks(problem: Problem) -> Iterator[_Block]:
    (batch, heads, queries, _), keys, device = problem.q.shape, problem.keys, problem.q.device
    budget, group = _SCORES_PER_BLOCK[device.type], heads // problem.kv_heads
    # Each size fills what the ones before it leave. Heads are whole groups, or part of one.
    rows = min(queries, max(_FEWEST_ROWS, budget // (keys * heads)), max(16 * budget // keys, 1))
    some_heads = min(max(budget // (rows * keys), 1), heads)
    some_heads = some_heads // group * group or math.gcd(some_heads, group)
    entries = max(budget // (rows * keys * heads), 1)
    indices = [
        torch.arange(n, dtype=torch.int32, device=device) for n in (batch, heads, queries, keys)
    ]
    steps = ((batch, entries), (queries, rows), (heads, some_heads))
    for b, i, h in itertools.product(
        *([slice(x, min(x + n, size)) for x in range(0, size, n)] for size, n in steps)
    ):
        kv_heads = b, slice(h.start // group, -(-h.stop // group))
        j, shown = (
            (slice(None), None) if problem.mask_cells is None else _live_keys(problem, b, h, i)
        )
        if len(own_keys := indices[3][j]):
            yield _Block(
                (b, h, i),
                kv_heads,
                j,
                (indices[0][b], indices[1][h], indices[2][i], own_keys),
                shown,
            )


def _live_keys(problem: Problem, b: slice, h: slice, i: slice) -> tuple[Tensor, Tensor | None]:
    """The keys that these queries may see, and unless they see them all, which."""
    cells, bits = problem.mask_cells, problem.mask_bits
    assert cells is not None
    assert bits is not None
    rows = slice(i.start // CELL_QUERIES, -(-i.stop // CELL_QUERIES))
    cells = cells[
        b if len(cells) > 1 else slice(None), h if cells.shape[1] > 1 else slice(None), rows
    ]
    live = (cells != HIDDEN).flatten(0, 2).any(0)
    keys = live.repeat_interleave(CELL_KEYS)[: problem.keys].nonzero()[:, 0]
    cells = cells[..., live]
    if (cells == SHOWN).all():
        return keys, None
    shown = spec.unpacked(cells, bits)[:, :, i.start % CELL_QUERIES :]
    return keys, shown[:, :, : i.stop - i.start, : len(keys)]


class _WithScoreMod(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor) -> Any:
        dtype = call.problem.arithmetic
        ctx.call = call._replace(problem=call.problem._replace(q=None, k=None, v=None))  # type: ignore[arg-type]
        ctx.save_for_backward(q, k, v, *captured)
        ctx.set_materialize_grads(False)
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        lse, largest = (q.new_full(q.shape[:3], -math.inf, dtype=dtype) for _ in range(2))
        substitutes = {x: y for x, y in zip(call.captured, captured, strict=True) if x is not y}
        for block in _blocks(call.problem):
            own = block.attend(call, block.inputs(q, k, v, dtype), substitutes)
            for whole, part in zip((out, lse, largest), own, strict=True):
                if part is not None:
                    whole[block.queries] = part
        ctx.mark_non_differentiable(largest)
        return out, lse if call.needs_lse else None, largest if call.needs_max else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *of_results: Tensor | None) -> Any:
        q, k, v, *captured = saved = ctx.saved_tensors
        call = ctx.call._replace(problem=ctx.call.problem._replace(q=q, k=k, v=v))
        dtype, probe = call.problem.arithmetic, _probe(call.score_mod, call.problem)
        if probe.steps != call.steps or len(probe.captured) != len(captured):
            raise RuntimeError(
                "score_mod computes something else than in the forward pass, as when it reads a "
                "loop's variable. Bind that with a default argument"
            )
        # Its variables may name other tensors by now, so those of forward take their places.
        needs = ctx.needs_input_grad[1:]
        leaves = [
            x.detach().requires_grad_(wanted) for x, wanted in zip(captured, needs[3:], strict=True)
        ]
        substitutes = dict(zip(probe.captured, leaves, strict=True))
        sums = [
            torch.zeros_like(x, dtype=torch.promote_types(x.dtype, dtype)) if wanted else None
            for x, wanted in zip((q, k, v, *leaves), needs, strict=True)
        ]
        for block in _blocks(call.problem):
            inputs = [
                x.requires_grad_(wanted)
                for x, wanted in zip(block.inputs(q, k, v, dtype), needs, strict=False)
            ]
            with torch.enable_grad():
                own = block.attend(call, inputs, substitutes)
            _add_gradients(block, own, of_results, [*inputs, *leaves], sums)
        return None, *(
            None if x is None else x.to(like.dtype) for x, like in zip(sums, saved, strict=True)
        )


def _add_gradients(
    block: _Block,
    own: Results,
    of_results: Sequence[Tensor | None],
    inputs: list[Tensor],
    sums: list[Tensor | None],
) -> None:
    pairs = [
        (x, whole[block.queries].to(x.dtype))
        for x, whole in zip(own, of_results, strict=True)
        if x is not None and whole is not None and x.requires_grad
    ]
    if not pairs:
        return
    torch.autograd.backward([x for x, _ in pairs], [gradient for _, gradient in pairs])
    per_key = (*block.kv_heads, block.keys)
    places: list[Any] = [block.queries, per_key, per_key, *[...] * (len(inputs) - 3)]
    for x, total, place in zip(inputs, sums, places, strict=True):
        if x.grad is not None and total is not None:
            total[place] += x.grad
            x.grad = None
