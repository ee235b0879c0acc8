"""flash-attn's `S_dmask`: each weight before it is normalized, and negative if it was dropped."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnhead_ext import _dropout, autograd, spec
from attnhead_ext.flash_attn._problems import Packing

_SIZE_STEP = 128  # its queries and keys are rounded up to a multiple of this


def keys_per_block(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """Those that share a scale in `S_dmask`, as flash-attn has them on an A100 or H100."""
    if head_dim <= 32:
        return 128
    with_dropout = 32 if 96 < head_dim <= 128 else 64
    is_doubled = not is_dropout and (head_dim <= 64 or 96 < head_dim <= 128)
    return 2 * with_dropout if is_doubled else with_dropout


@torch.no_grad()
def signed_weights(problem: spec.Problem, packings: Sequence[Packing] = ()) -> Tensor:
    """[sequences, heads, queries, keys], with zeros where there is no visible pair.

    It is empty without dropout. A packed problem needs the `packings` of its queries and keys.
    """
    if problem.seeds is None:
        return problem.q.new_empty(0)
    longest = [x.longest() for x in packings] or [problem.q.shape[-2], problem.keys]
    sizes = (size + -size % _SIZE_STEP for size in longest)
    result = problem.q.new_zeros(*problem.seeds.shape, *sizes)
    places = [result] if problem.query_spans is None else result
    for place, (own, _, _) in zip(places, problem.sequences(), strict=True):
        if own.keys > 0:
            place[..., : own.q.shape[-2], : own.keys] = _of_unpacked(own)
    return result


def _of_unpacked(problem: spec.Problem) -> Tensor:
    """flash-attn takes the blocks of keys from the last, and shifts by the maximum so far."""
    assert problem.seeds is not None
    q, keys = problem.q, problem.keys
    logits, visible = spec.to_logits(problem, autograd.dense_scores(problem))
    logits = logits if visible is None else logits.where(visible, -math.inf)
    size = keys_per_block(q.device, q.shape[-1], True, problem.causal)
    maxima = torch.stack([block.amax(-1) for block in logits.split(size, -1)], -1)
    shifts = maxima.flip(-1).cummax(-1).values.flip(-1).repeat_interleave(size, -1)[..., :keys]
    weights = (logits - shifts).exp().to(q.dtype)
    kept = _dropout.kept(problem.seeds, problem.dropout_p, q.shape[-2], keys)
    # A weight that rounds to zero would lose its sign.
    smallest = torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps
    return weights.where(kept, -weights.clamp(min=smallest)).masked_fill(logits == -math.inf, 0)
