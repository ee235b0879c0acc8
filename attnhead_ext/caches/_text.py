"""The token ids that a cache has seen, by which it tells its own text from another."""

import torch
from torch import Tensor

from attnhead_ext.capture import Generation

UNKNOWN = -1  # a token that came as an embedding, or that a cache of format 2 holds
Piece = tuple[int, Tensor]  # a position, and the ids from there on, [batch, tokens]


def with_rows(ids: Tensor, rows: int) -> Tensor:
    """Repeated as generate does for beams and samples, if that gives so many."""
    return ids.repeat_interleave(rows // len(ids), 0) if rows > len(ids) else ids


def joined(pieces: list[Piece], rows: int, tokens: int) -> Tensor:
    """A later piece takes the place of tokens that were taken back."""
    ids = torch.full((rows, tokens), UNKNOWN, device=pieces[-1][1].device if pieces else "cpu")
    for first, own in pieces:
        own = with_rows(own, rows)[:rows, : tokens - first]
        ids[:, first : first + own.shape[1]] = own
    return ids


def require_same_text(held: Tensor, generation: Generation) -> None:
    """`generate` may be given the cache's tokens again, or only those that follow them."""
    ids, seen = generation.ids, held.shape[1]
    if generation.given != generation.prompt:
        covered = (generation.prompt or 0) - (generation.given or 0)
        if covered != seen:
            raise ValueError(
                f"the cache has seen {seen} tokens, but attention_mask covers {covered} before "
                "the new ones"
            )
        ids = None
    rows = generation.rows or len(held)
    if ids is None and len(held) not in (1, rows) and len(held) % rows:
        raise ValueError(
            f"the cache has {len(held)} sequences, and generate was given {rows} that do not show "
            "which they go on from. Repeat the cache's first, with batch_repeat_interleave"
        )
    if ids is None or max(rows, len(held)) % min(rows, len(held)):
        return
    given, held = with_rows(ids[:, :seen], len(held)), with_rows(held, rows).to(ids.device)
    differs = (given != held) & (held != UNKNOWN)
    if generation.real is not None:
        differs &= with_rows(generation.real[:, :seen], len(held)).to(ids.device).bool()
    if differs.any():
        row, token = differs.nonzero()[0].tolist()
        raise ValueError(
            f"generate was given another text than the cache holds: token {token} of sequence "
            f"{row} is {int(given[row, token])}, and the cache has seen {int(held[row, token])}. "
            "For each new question about one context, use a copy() of the cache"
        )
