"""Replacing the outputs of some heads while a model runs."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnhead_ext.analysis._model import Attached, Inputs, Names
from attnhead_ext.analysis._queries import Queries, QueryFinder
from attnhead_ext.hf import Layer
from attnhead_ext.spec import select

if TYPE_CHECKING:
    from attnhead_ext.hf import Call

_MODES = ("zero", "mean", "patch")


class Ablation:
    """Called with each layer's heads' outputs, it returns them with the chosen ones replaced."""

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
        chosen, heads = self._chosen[layer.index], out.shape[2]
        new = out.new_zeros(()) if queries is None else self._replacement(layer, queries, out)
        new = new.to(out).expand(*out.shape[:2], len(chosen), out.shape[3])
        order = [heads + chosen.index(x) if x in chosen else x for x in range(heads)]
        return select(torch.cat([out, new], 2), 2, order)

    def _replacement(self, layer: Layer, queries: Queries, out: Tensor) -> Tensor:
        if self._mode == "patch":
            return _at_positions(self._stored[layer.index], queries)
        # Without a source, generation keeps the mean of its prompt.
        if not self._has_source:
            is_prompt = queries.first == 0 if layer.index in self._stored else True
            if isinstance(is_prompt, Tensor):
                mean = self._stored[layer.index]
                # In place, where a captured graph finds it, whichever mode made the tensor.
                with torch.inference_mode():
                    mean.copy_(self._outputs(layer, queries, out).where(is_prompt, mean))
            elif is_prompt:
                self._stored[layer.index] = self._outputs(layer, queries, out)
        return self._stored[layer.index]

    def _store_source(self, layer: Layer, call: "Call", out: Tensor) -> None:
        queries = self._find_queries(layer, call)
        if layer.index in self._chosen:
            self._stored[layer.index] = self._outputs(layer, queries, out)

    def _outputs(self, layer: Layer, queries: Queries, out: Tensor) -> Tensor:
        """Of the chosen heads, in the form that is stored."""
        own = select(out.detach(), 2, self._chosen[layer.index])
        if self._mode == "patch":
            return own
        total = own.where(queries.real[..., None, None], 0).sum((0, 1), dtype=torch.float64)
        return (total / queries.real.sum()).to(out.dtype)


def _at_positions(source: Tensor, queries: Queries) -> Tensor:
    """The rows of `source`, [batch, tokens, heads, dim], that are at the queries' positions."""
    (batch, count), first, tokens = queries.real.shape, queries.first, source.shape[1]
    fewest = count if isinstance(first, Tensor) else first + count
    if len(source) not in (1, batch) or tokens < fewest:
        raise ValueError(
            f"the source has {len(source)} sequences of {tokens} tokens, which do not "
            f"cover the input's {batch} of {fewest}"
        )
    if not isinstance(first, Tensor):
        return source[:, first : first + count]
    # A GPU cannot raise for positions past the source, so they get NaN.
    positions = torch.arange(count, device=first.device) + first
    rows = source.index_select(1, positions.clamp(max=tokens - 1))
    return rows.where(positions[:, None, None] < tokens, torch.nan)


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
