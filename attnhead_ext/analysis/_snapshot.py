"""What every head had at one site in one run, and patching that into another."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.analysis._runs import Staged, Visit
from attnhead_ext.hooks import Call, Edit, sites

Place = tuple[int, int]  # a layer and a depth


class Snapshot:
    """A pattern is kept as its Q and K, and patched in as the output that it gives. So all sites
    take memory linear in tokens."""

    def __init__(self, site: str) -> None:
        self.site, self.stage = site, sites.STAGE_OF[site]
        self.written_site = "out" if site == "pattern" else site
        self.values: dict[Place, Any] = {}

    def note(self, visit: Visit, out: Tensor) -> None:
        """A hook."""
        value: Any
        if self.site == "pattern":
            inputs = {site: sites.read(visit.call, out, site) for site in ("q", "k")}
            value = sites.EditedCall(visit.call, inputs, {})
        else:
            value = sites.read(visit.call, out, self.site)
        self.values[visit.number, visit.depth] = value

    def at(self, visit: Visit, out: Tensor) -> Tensor:
        """For `written_site`, in the run that this visit is of."""
        value: Tensor | Call = self.values[visit.number, visit.depth]
        if isinstance(value, Tensor):
            return value
        return sites.with_inputs(value, {"v": sites.read(visit.call, out, "v")})[1]

    def patching(
        self,
        heads: Mapping[int, Tensor],
        tokens_of: Callable[[Visit], Tensor | None] = lambda _: None,
    ) -> Staged:
        """`heads` is bool [copies, heads] by layer, for a run on so many copies of the batch.

        That run may have only the last of the tokens.
        """

        def hook(visit: Visit, out: Tensor) -> Edit | None:
            if visit.number not in heads:
                return None
            own, site = sites.read(visit.call, out, self.written_site), self.written_site
            chosen = heads[visit.number].to(out.device)[:, None, None, :, None]
            if (tokens := tokens_of(visit)) is not None:
                chosen = chosen & _like(tokens[..., None, None], own, len(chosen))
            new = _like(self.at(visit, out), own, len(chosen))
            values = new.where(chosen, _like(own, own, len(chosen))).flatten(0, 1)
            return lambda call, out: sites.written(call, out, site, range(out.shape[2]), values)

        return Staged(hook, self.stage)


def _like(values: Tensor, own: Tensor, copies: int) -> Tensor:
    """[copies or 1, batch, the tokens of `own`, ...], from one batch or from all its copies."""
    return torch.unflatten(values[:, -own.shape[1] :], 0, (-1, len(own) // copies))
