"""Replacing the outputs of some heads while a model runs."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnhead_ext.analysis._model import Attached, Inputs, Names
from attnhead_ext.analysis._queries import Queries, QueryFinder
from attnhead_ext.hf._layer import Layer

if TYPE_CHECKING:
    from attnhead_ext.hf._call import Call

_MODES = ("zero", "mean", "patch")


class Ablation:
    """A hook."""

    def __init__(self, attached: Attached, names: Names, mode: str, source: Inputs | None) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode is {mode!r}, and must be one of {', '.join(_MODES)}")
        if mode == "patch" and source is None:
            raise ValueError("mode 'patch' needs a source: the input to take the outputs from")
        if mode == "zero" and source is not None:
            raise ValueError("mode 'zero' takes no source")
        self._chosen, self._mode = attached.by_layer(names), mode
        self._has_source, self._find_queries = source is not None, QueryFinder()
        self._stored: dict[int, Tensor] = {}  # [chosen, dim] for means, or [batch, tokens] of those
        if source is not None:
            attached.observe(source, self._store_source)

    def __call__(self, layer: Layer, call: "Call", out: Tensor) -> Tensor:
        queries = None if self._mode == "zero" else self._find_queries(layer, call)
        if layer.index not in self._chosen:
            return out
        edited = out.clone()
        edited[:, :, self._chosen[layer.index]] = (
            0 if queries is None else self._replacement(layer, queries, out).to(out)
        )
        return edited

    def _replacement(self, layer: Layer, queries: Queries, out: Tensor) -> Tensor:
        # Without a source, generation keeps the mean of its prompt.
        if not self._has_source and (queries.start == 0 or layer.index not in self._stored):
            self._store(layer, queries, out.detach())
        stored = self._stored[layer.index]
        if self._mode == "mean":
            return stored
        if len(stored) not in (1, len(out)) or stored.shape[1] < queries.positions.stop:
            raise ValueError(
                f"the source has {len(stored)} sequences of {stored.shape[1]} tokens, which do not "
                f"cover the input's {len(out)} of {queries.positions.stop}"
            )
        return stored[:, queries.positions]

    def _store_source(self, layer: Layer, call: "Call", out: Tensor) -> None:
        queries = self._find_queries(layer, call)
        if layer.index in self._chosen:
            self._store(layer, queries, out)

    def _store(self, layer: Layer, queries: Queries, out: Tensor) -> None:
        own = out[:, :, self._chosen[layer.index]]
        self._stored[layer.index] = own[queries.real].mean(0) if self._mode == "mean" else own


def random_names(attached: Attached, count: int, exclude: Names, seed: int) -> list[str]:
    taken = attached.by_layer(exclude)
    names = [
        f"{layer.index}.{head}"
        for layer in attached.layers
        for place, head in enumerate(layer.heads)
        if place not in taken.get(layer.index, ())
    ]
    if not 0 <= count <= len(names):
        raise ValueError(f"count is {count}, and must be from 0 to the {len(names)} heads on offer")
    order = torch.randperm(len(names), generator=torch.Generator().manual_seed(seed))
    return [names[index] for index in sorted(order[:count].tolist())]
