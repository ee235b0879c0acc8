"""What a mask shows about padding, where nothing else says which tokens are real.

A token that the mask hides from every query is padding. But a mask may also hide each token from
itself, let padding see itself, or only weaken it. Those forms can look like real tokens, so they
leave a doubt, and whatever depends on the answer is refused. Doubts are tensors, so that finding
one does not make the host wait for a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext import spec

_HIDING_BIAS = -1000  # a float mask below this is meant to hide
_FAINT_BIAS = -16  # below this, it leaves a key about float32's epsilon of its weight


class RealTokens(NamedTuple):
    real: Tensor  # bool [batch or 1, queries]
    doubt: Tensor | bool = False


def shown(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _HIDING_BIAS


def shown_in_full(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _FAINT_BIAS


def own_columns(mask: Tensor, first: int | Tensor, count: int) -> Tensor:
    """Those of the queries' own keys, of which the first has the index `first`."""
    mask = spec.without_expansion(mask)
    if mask.shape[-1] == 1:
        return mask.expand(*mask.shape[:-1], count)
    if isinstance(first, Tensor):
        return mask.index_select(-1, torch.arange(count, device=mask.device) + first)
    return mask[..., first : first + count]


def read_dense(mask: Tensor, first: int | Tensor, count: int) -> RealTokens:
    """`mask` broadcasts to [batch, heads, queries, keys]."""
    square = own_columns(spec.with_dimensions(mask, 4), first, count)
    own = square[:, :, 0] if square.shape[2] == 1 else square.diagonal(0, 2, 3)
    sees_itself = shown(own).any(1)
    is_faint = sees_itself & ~shown_in_full(own).any(1)
    if square.shape[2] == 1:  # a mask of keys alone, or of one query, which some rule may hide
        real = sees_itself if count > 1 else sees_itself | ~sees_itself.any()
        return RealTokens(real, is_faint.any())
    others = ~torch.eye(count, dtype=torch.bool, device=mask.device)
    seen = shown_in_full(square).any(1) & others
    by_others = seen.any(1)
    real, doubt = _judged(sees_itself, by_others, seen.diagonal(-1, 1, 2), seen.diagonal(1, 1, 2))
    # Padding's queries may be let see everything, so that no row is empty. Only they see it then.
    sees_all = (seen | ~others).all(2)
    is_apart = sees_all & ~(seen & ~sees_all[..., None]).any(1) & ~sees_all.all(1, keepdim=True)
    return RealTokens(real, doubt | (is_faint & ~by_others).any() | (is_apart.sum(1) > 1).any())


def read_sparse(cells: Tensor, bits: Tensor, first: int | Tensor, count: int) -> RealTokens:
    """Only neighbours are asked, since all pairs would take quadratic memory."""

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return spec.shown_at(cells, bits, queries, keys + first).any(1)

    tokens = torch.arange(count, device=cells.device)
    sees_itself = sees(tokens, tokens)
    if count == 1:
        return RealTokens(sees_itself | ~sees_itself.any())
    backwards, forwards = sees(tokens[1:], tokens[:-1]), sees(tokens[:-1], tokens[1:])
    return _judged(sees_itself, pad(backwards, (0, 1)) | pad(forwards, (1, 0)), backwards, forwards)


def _judged(
    sees_itself: Tensor, by_others: Tensor, backwards: Tensor, forwards: Tensor
) -> RealTokens:
    """The first two are [batch, tokens]. The others are [batch, tokens - 1], for each pair of
    neighbours: whether the later one sees the earlier, and whether the earlier sees the later."""
    # Then padding has no mark of its own, and we know that there is none only if no token is left
    # out of the chain.
    hides_diagonal = (by_others & ~sees_itself).any()
    # Only the last token of a causal sequence, or a sequence's only one, is seen by itself alone.
    ends_causal_run = pad(backwards, (1, 0)) & ~pad(forwards, (2, 0))[:, :-1]
    is_only_token = sees_itself.sum(1, keepdim=True) == 1
    is_lonely = sees_itself & ~by_others & ~ends_causal_run & ~is_only_token
    doubt = torch.where(hides_diagonal, ~backwards.all(), is_lonely.any())
    return RealTokens(sees_itself | hides_diagonal, doubt)


def require_no_doubt(doubt: Tensor | bool) -> None:
    if doubt is not False and not (isinstance(doubt, Tensor) and doubt.is_meta) and doubt:
        raise NotImplementedError(
            "the model's mask does not show which tokens are padding, and this result depends on "
            "that. Say so around the run: `with heads.padding(is_padding):`, or "
            "`with heads.padding(False):` if there is none"
        )
