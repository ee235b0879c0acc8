"""The one way in which heads are changed: a function of their values, at a site and positions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from attnhead_ext.capture import STAGE_OF, Activations, AttentionCall, Edit

# The chosen heads' new values, which may broadcast, or a function that makes them of the old ones.
# It keeps no state: checkpointing applies it again, maybe after the session has closed.
Change = Tensor | Callable[[Tensor], Tensor]
ChosenTokens = Tensor | None  # bool [batch, the site's tokens], or None for all


class Intervention:
    """A hook for a Session."""

    def __init__(
        self,
        heads: Mapping[int, Sequence[int] | None] | None,
        site: str,
        change: Callable[[AttentionCall, ChosenTokens], Change],
        positions: Callable[[AttentionCall], ChosenTokens] | None = None,
        stage: int | None = None,
    ) -> None:
        """`heads` are places by layer, where None is all. `change` is asked at each of their calls.

        `stage` is for a change that stands for one of an earlier site.
        """
        self._heads, self._site, self._change, self._positions = heads, site, change, positions
        self.stage = STAGE_OF[site] if stage is None else stage

    def __call__(self, call: AttentionCall) -> Edit | None:
        if self._heads is not None and call.layer not in self._heads:
            return None
        heads = None if self._heads is None else self._heads[call.layer]
        tokens = None if self._positions is None else self._positions(call)
        return partial(_changed, self._site, heads, tokens, self._change(call, tokens))


def _changed(
    site: str, heads: Sequence[int] | None, tokens: ChosenTokens, change: Change, given: Activations
) -> Activations:
    heads = range(given.out.shape[2]) if heads is None else heads
    if isinstance(change, Tensor) and tokens is None:  # reading a pattern would be wasted work
        return given.written(site, heads, change)
    old = given.read(site, heads)
    new = change if isinstance(change, Tensor) else change(old)
    new = new if tokens is None else new.to(old).where(tokens[..., None, None], old)
    return given.written(site, heads, new)
