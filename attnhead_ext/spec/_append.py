"""Adding tokens to a cache, as one launch. See csrc/common/append.h."""

from typing import Annotated, NamedTuple

from torch import Tensor

SymInt = Annotated[int, "a size, which a trace may leave open"]


class Append(NamedTuple):
    """The binding reads these fields by name. The cache and the lengths lie as in a Problem."""

    new_k: Tensor  # [batch, kv heads, tokens, dim]
    new_v: Tensor
    k: Tensor
    v: Tensor
    page_table: Tensor | None
    lengths: Tensor | None  # of the cache so far; None where each is `seen`
    new_lengths: Tensor | None  # int32
    seen: SymInt  # the position of the first new token
    # Rotary positions, for K and q. A token's position is its index in the cache.
    cos: Tensor | None = None  # [positions, pairs of dims that turn]
    sin: Tensor | None = None
    q: Tensor | None = None
    rotated_q: Tensor | None = None
    interleaved: bool = False  # a pair is two neighbouring dims, and not one of each half
    queries_advance: bool = False  # or else they all have the first new token's position
    k_scales: Tensor | None = None  # for int8 pages
    v_scales: Tensor | None = None
    # For a cache that does not keep every token.
    positions: Tensor | None = None  # int32 pages, shaped like the scales
    steps: Tensor | None = None  # [batch, kv heads, tokens]: each one's place after the old; or -1
    # The model's mask is by position, and `shown` gets it by index in the cache.
    shown: Tensor | None = None  # bool [batch, heads, 1, keys that the table covers]
    key_mask: Tensor | None = None  # bool [batch, 1, 1, positions]
    earliest: SymInt = 0  # of the positions that are shown
    group_ends: int = 0  # of the heads of `shown`


WRITTEN_FIELDS = (
    *("k", "v", "k_scales", "v_scales", "positions"),
    *("new_lengths", "rotated_q", "shown"),
)
