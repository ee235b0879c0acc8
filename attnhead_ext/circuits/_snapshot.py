"""What every head had at one site in one run, and patching that into another."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.capture import STAGE_OF, Activations, AttentionCall
from attnhead_ext.probing import Change, Intervention

Place = tuple[int, int]  # a layer and a depth


class Snapshot:
    """A pattern is kept as its Q and K, and patched in as the output that it gives. So all sites
    take memory linear in tokens."""

    def __init__(self, site: str) -> None:
        self.site, self.stage = site, STAGE_OF[site]
        self.written_site = "out" if site == "pattern" else site
        self.values: dict[Place, Any] = {}

    def note(self, call: AttentionCall) -> None:
        value: Any
        if self.site == "pattern":
            inputs = {site: call.activations.read(site) for site in ("q", "k")}
            value = call.activations._replace(inputs=inputs, patterns={})
        else:
            value = call.activations.read(self.site)
        self.values[call.layer, call.depth] = value

    def at(self, call: AttentionCall) -> Tensor:
        """For `written_site`, in the run that this call is of."""
        value: Tensor | Activations = self.values[call.layer, call.depth]
        if isinstance(value, Tensor):
            return value
        return value.with_inputs({"v": call.activations.read("v")}).out

    def patching(
        self,
        heads: Mapping[int, Tensor],
        tokens_of: Callable[[AttentionCall], Tensor | None] = lambda _: None,
    ) -> Intervention:
        """`heads` is bool [copies, heads] by layer, for a run on so many copies of the batch.

        That run may have only the last of the tokens.
        """

        def patch(call: AttentionCall, _: object) -> Change:
            new, tokens, copies = self.at(call), tokens_of(call), len(heads[call.layer])

            def patched(own: Tensor) -> Tensor:
                chosen = heads[call.layer].to(own.device)[:, None, None, :, None]
                if tokens is not None:
                    chosen = chosen & _like(tokens[..., None, None], own, copies)
                return _like(new, own, copies).where(chosen, _like(own, own, copies)).flatten(0, 1)

            return patched

        return Intervention(dict.fromkeys(heads), self.written_site, patch, stage=self.stage)


def _like(values: Tensor, own: Tensor, copies: int) -> Tensor:
    """[copies or 1, batch, the tokens of `own`, ...], from one batch or from all its copies."""
    return torch.unflatten(values[:, -own.shape[1] :], 0, (-1, len(own) // copies))
