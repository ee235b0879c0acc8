"""Which run of the model an attention call belongs to, and whose run that is."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext import hf
from attnhead_ext.hooks import Call, Edit, Kind, Layer, Queries

# Who runs the model: a thread's number, and a level. That is 0 for the user's runs, and rises with
# each hidden run, which we make for a source, a scan or importance.
Caller = tuple[int, int]


def is_users(caller: Caller) -> bool:
    return caller[1] == 0


class History:
    """What one caller's calls leave for those that follow, maybe in a later run."""

    def __init__(self) -> None:
        self.self_attention: Visit | None = None  # the latest
        # By layer and depth: a run, the position after its last query, and that query's key.
        self.ends: dict[tuple[int, int], tuple[Run, int, Tensor]] = {}


class Run:
    """One forward pass of the model, or of a part that was called alone."""

    def __init__(self, opener: nn.Module | None, caller: Caller, layers: int) -> None:
        self.opener, self.caller = opener, caller
        self.calls = [0] * layers  # how often each has attended
        self.labelled: Tensor | None = None  # [batch, tokens]: a decoder's, up to its last label
        self.was_compiled = False


class Visit(NamedTuple):
    """One call of one layer."""

    number: int  # the layer's
    depth: int  # how often it has attended before in this run
    layer: Layer
    call: Call
    run: Run
    history: History

    def queries(self) -> Queries:
        """A query is padding if the mask hides it from itself."""
        if self.is_self_attention():
            first, real = self.call.queries()
            if not isinstance(self.layer, hf.Layer) and not isinstance(first, Tensor):
                self._require_whole_cache(first, first + real.shape[1])
        else:
            first, real = self._queries_of_cross_attention()
        labelled = self.run.labelled
        if labelled is not None and self.kind() != "encoder" and labelled.shape == real.shape:
            real = real & labelled.to(real.device)
        return Queries(first, real)

    def kind(self) -> Kind | None:
        kinds = self.layer.kinds_by_depth
        return kinds[self.depth] if self.depth < len(kinds) else self.layer.kind

    def is_self_attention(self) -> bool:
        return self.kind() != "cross" and self.call.k.shape[2] >= self.call.q.shape[2]

    def _queries_of_cross_attention(self) -> Queries:
        (batch, _, count, _), before = self.call.q.shape, self.history.self_attention
        if before is not None and (len(before.call.q), before.call.q.shape[2]) == (batch, count):
            shares = self.layer.shares_queries
            if before.kind() == "decoder" if shares is None else shares:
                return before.queries()
        return Queries(0, self.call.q.new_ones(batch, count, dtype=torch.bool))

    def _require_whole_cache(self, start: int, stop: int) -> None:
        """Positions are counted in keys. That fails if the last call's last key has moved."""
        place, k = (self.number, self.depth), self.call.k.detach()
        run, end, last_key = self.history.ends.get(place, (None, 0, k))
        if run is not self.run and 0 < start < end and torch.equal(k[:, :, start - 1], last_key):
            raise NotImplementedError(
                f"layer {self.number} drops old keys from its cache, so its tokens' positions are "
                "not known. Only zero ablation can follow that"
            )
        if stop > 0:
            self.history.ends[place] = (self.run, stop, k[:, :, stop - 1].clone())


Hook = Callable[[Visit, Tensor], Edit | None]  # also gets the heads' outputs


class Staged(NamedTuple):
    """A hook that changes a site, and so runs before those that only look."""

    hook: Hook
    stage: int
