"""The drop-in for torch.nn.attention.flex_attention.flex_attention."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attnhead_ext import autograd, spec
from attnhead_ext.compat import torch_internals
from attnhead_ext.functional._block_mask import from_block_mask
from attnhead_ext.functional._inputs import checked_inputs
from attnhead_ext.functional._observer import current_observer, observed
from attnhead_ext.functional._score_mod import FlexResults, attend_with
from attnhead_ext.functional._user_functions import Function


@torch_internals.not_compiled
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Torch's function of this name as it is when compiled, on our kernels, with no compiler.

    Args:
        block_mask: torch's BlockMask, or a `sparse_mask`, which spares evaluating it at each call.
        kernel_options: torch's hints for tuning its kernels. They change no result, nor our speed.
    """
    from torch.nn.attention.flex_attention import AuxOutput, BlockMask  # which is slow to import

    spec.require_flag("enable_gqa", enable_gqa)
    spec.require_flag("return_lse", return_lse)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    if not isinstance(block_mask, BlockMask | spec.SparseMask | None):
        raise TypeError(
            f"block_mask is a {type(block_mask).__name__}, and must be a BlockMask or a sparse_mask"
        )
    if not isinstance(kernel_options, Mapping | None):
        raise TypeError(f"kernel_options is a {type(kernel_options).__name__}, and must be a dict")
    names = ("query", "key", "value", "block_mask")
    q, k, v, _ = checked_inputs(names, query, key, value, None)
    if (query.ndim, key.ndim, value.ndim) != (4, 4, 4):
        raise ValueError("query, key and value must be [batch, heads, tokens, dim]")
    if not enable_gqa and k.shape[1] != q.shape[1]:
        raise ValueError(
            f"key has {k.shape[1]} heads, but query has {q.shape[1]}; "
            "grouped heads need enable_gqa=True"
        )
    if isinstance(block_mask, BlockMask):
        block_mask = from_block_mask(block_mask, q, k)
    elif block_mask is not None:
        spec.require_fitting("block_mask", block_mask, ("query", q), k.shape[2])
    order = sorted(range(3), key=lambda dim: -query.stride()[dim])  # torch's output has q's
    problem = spec.describe(q, k, v, block_mask, scale=scale, tokens_first=order == [0, 2, 1])
    needs_lse, needs_max = (
        (return_lse, False) if return_aux is None else (return_aux.lse, return_aux.max_scores)
    )
    results = None
    if score_mod is not None and not problem.has_no_queries() and problem.keys:
        if current_observer() is not None:
            raise NotImplementedError(
                "in an attached model, heads with a score_mod cannot be recorded or ablated"
            )
        results = attend_with(score_mod, problem, needs_lse, needs_max)
    out, lse, max_scores = results or _fused(problem, needs_lse, needs_max)
    out = out.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
    if return_aux is not None:
        return out, AuxOutput(lse, max_scores)
    return (out, lse) if return_lse else out


def _fused(problem: spec.Problem, needs_lse: bool, needs_max: bool) -> FlexResults:
    out, lse = autograd.attend(problem, needs_lse)
    largest = autograd.statistics(problem, ("max_logit",), None).max_logit if needs_max else None
    return FlexResults(observed(problem, out), lse, largest)
