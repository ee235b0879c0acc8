"""Attention with a user's function of the scores, which runs between our staged kernels.

It goes a block of queries at a time, and backward computes each again, so memory stays linear.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnhead_ext import autograd
from attnhead_ext.functional._score_blocks import ScoreBlock, blocks_of
from attnhead_ext.functional._user_functions import Function, Probe, broadcast_call
from attnhead_ext.spec import Problem


class FlexResults(NamedTuple):
    out: Tensor
    lse: Tensor | None
    max_scores: Tensor | None


def attend_with(
    score_mod: Function, problem: Problem, needs_lse: bool, needs_max: bool
) -> FlexResults | None:
    """The problem has one batch dimension, some scores, and only a scale and a sparse mask.

    None if no pair is visible.
    """
    if (pair := _visible_pair(problem)) is None:
        return None
    probe = _probe(score_mod, problem, pair)
    if not probe.result.is_floating_point():
        raise TypeError(f"score_mod returned {probe.result.dtype}, and must return a float")
    if torch.is_grad_enabled() and any(
        x.requires_grad and not seen for x, seen in probe.captured.items()
    ):
        raise NotImplementedError(
            "score_mod reads a tensor that requires a gradient under no_grad, or hands it whole to "
            "an autograd Function. Detach it, or index it first"
        )
    call = _ModifiedCall(
        score_mod, pair, probe.steps, [*probe.captured], problem, needs_lse, needs_max
    )
    # In 16 bits, a gradient that many scores add to would lose most of them.
    wide = [x.float() if x.requires_grad and x.element_size() == 2 else x for x in probe.captured]
    return FlexResults(*_WithScoreMod.apply(call, problem.q, problem.k, problem.v, *wide))


def _visible_pair(problem: Problem) -> list[Tensor] | None:
    """Its b, h, i and j."""
    if (block := next(blocks_of(problem), None)) is None:
        return None
    scores = problem.q.new_zeros(()).expand([x.numel() for x in block.indices])
    return [x[0, 0, 0, 0].clone() for x in block.visible_only(scores)[1:]]


def _probe(score_mod: Function, problem: Problem, pair: list[Tensor]) -> Probe:
    # With a gradient, the score shows which autograd Functions it goes through.
    with torch.enable_grad():
        score = problem.q.new_ones((), dtype=problem.arithmetic, requires_grad=True).clone()
    return Probe("score_mod", score_mod, [score, *map(Tensor.clone, pair)])


class _ModifiedCall(NamedTuple):
    score_mod: Function
    pair: list[Tensor]  # that it is probed at
    steps: list[object]  # of that probe
    captured: list[Tensor]
    problem: Problem
    needs_lse: bool
    needs_max: bool


def _attend(
    block: ScoreBlock,
    call: _ModifiedCall,
    inputs: list[Tensor],
    substitutes: Mapping[Tensor, Tensor],
) -> FlexResults:
    (q, k, v), shown = inputs, block.shown
    with torch.autocast(q.device.type, enabled=False):
        scores = autograd.per_head_product(q, k.mT, call.problem.scale)
        modified = broadcast_call(call.score_mod, block.visible_only(scores), substitutes)
        logits = modified.to(scores.dtype)
        out = autograd.per_head_product(autograd.softmax(logits, shown), v, 1.0)
    if not (call.needs_lse or call.needs_max):
        return FlexResults(out, None, None)
    logits = logits if shown is None else logits.where(shown, -math.inf)
    largest = logits.detach().amax(-1)
    is_blind = largest == -math.inf  # whose lse would have a gradient of NaN
    lse = logits.masked_fill(is_blind[..., None], 0).logsumexp(-1).masked_fill(is_blind, -math.inf)
    return FlexResults(out, lse, largest)


class _WithScoreMod(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _ModifiedCall, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor
    ) -> Any:
        dtype = call.problem.arithmetic
        ctx.call = call._replace(problem=call.problem._replace(q=None, k=None, v=None))  # type: ignore[arg-type]
        ctx.save_for_backward(q, k, v, *captured)
        ctx.set_materialize_grads(False)
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        lse, largest = (q.new_full(q.shape[:3], -math.inf, dtype=dtype) for _ in range(2))
        substitutes = {x: y for x, y in zip(call.captured, captured, strict=True) if x is not y}
        for block in blocks_of(call.problem):
            own = _attend(block, call, block.inputs(q, k, v, dtype), substitutes)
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
        dtype, probe = call.problem.arithmetic, _probe(call.score_mod, call.problem, call.pair)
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
            torch.zeros_like(x, dtype=dtype) if wanted else None
            for x, wanted in zip((q, k, v), needs, strict=False)
        ]
        for block in blocks_of(call.problem):
            inputs = [
                x.requires_grad_(wanted)
                for x, wanted in zip(block.inputs(q, k, v, dtype), needs, strict=False)
            ]
            with torch.enable_grad():
                own = _attend(block, call, inputs, substitutes)
            _add_gradients(block, own, of_results, inputs, sums)
        sums += [x.grad for x in leaves]  # autograd has added these up, or left them None
        return None, *(
            None if x is None else x.to(like.dtype) for x, like in zip(sums, saved, strict=True)
        )


def _add_gradients(
    block: ScoreBlock,
    own: FlexResults,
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
    for x, total, place in zip(inputs, sums, (block.queries, per_key, per_key), strict=True):
        if x.grad is not None and total is not None:
            total[place] += x.grad
