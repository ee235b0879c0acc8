"""The layers of a cache that stay the model's own: recurrent states, and keys that it works on."""

import copy
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from attnhead_ext.compat import stored, torch_internals


def copied(layer: Any, shared: Container[str] = ("keys", "values")) -> Any:
    """States are written in place. Keys and values never are, so copies share those."""
    own = copy.copy(layer)
    states = {name: x for name, x in vars(layer).items() if name not in shared}
    vars(own).update(torch_internals.map_only(Tensor, lambda x: x.detach().clone(), states))
    return own


def state_alone(layer: Any) -> Any:
    """A new layer for the recurrent state that this one keeps beside its keys, if it has one."""
    if not hasattr(layer, "conv_states"):
        return None
    return LinearAttentionLayer(number_of_states=getattr(layer, "number_of_states", 1))


def shortest(layer: Any, seen: int) -> int:
    """The fewest tokens that it can be cropped to. A state goes back only while it is recorded."""
    if hasattr(layer, "conv_states") and not getattr(layer, "record_past", False):
        return seen
    return layer.span if isinstance(layer, LatentLayer) else 0


def nbytes(layer: Any) -> int:
    """Without its counters."""
    tensors = (x for x in torch_internals.leaves(vars(layer)) if isinstance(x, Tensor) and x.ndim)
    return sum(x.nbytes for x in tensors)


@stored
class LatentLayer(DynamicLayer):
    """All heads share one latent for each token, from which the model makes their K and V.

    So a cut keeps or drops whole tokens. The model gets zeros for those, which the back end hides.
    """

    # int32 [batch, kept]: the positions of the first stored tokens, or `span` for an empty slot.
    places: Tensor | None = None
    span = 0  # how many tokens those are chosen from
    _are_gaps_hidden = False  # in the call that is starting

    def keep_only(self, kept: Tensor) -> None:
        """`kept` is bool [batch, tokens seen]."""
        assert self.keys is not None
        assert self.values is not None
        kept, count = kept.to(self.keys.device), int(kept.sum(1).max())
        sizes = self.keys[0, :, 0].nbytes + self.values[0, :, 0].nbytes
        if count * (sizes + torch.int32.itemsize) >= kept.shape[1] * sizes:
            return  # the positions would take more than the cut saves
        order = (~kept).byte().argsort(dim=1, stable=True)[:, :count]
        is_used, rows = kept.gather(1, order), order[:, None, :, None]
        self.keys, self.values = (
            x.take_along_dim(rows, 2) * is_used[:, None, :, None] for x in (self.keys, self.values)
        )
        self.span = kept.shape[1]
        self.places = order.where(is_used, self.span).int()

    def held(self) -> Tensor | None:
        """bool [batch, span], which the caller must apply."""
        self._are_gaps_hidden = True
        if self.places is None:
            return None
        marks = self.places.new_zeros(len(self.places), self.span + 1, dtype=torch.bool)
        return marks.scatter_(1, self.places.long(), True)[:, :-1]

    def share(self) -> float:
        if self.places is None:
            return 1.0
        kept = float((self.places < self.span).sum(1).float().mean())
        return 1 - (self.span - kept) / self.get_seq_length()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        are_hidden, self._are_gaps_hidden = self._are_gaps_hidden, False
        if self.places is None:
            return super().update(key_states, value_states)
        if not are_hidden:
            raise RuntimeError("only an attached model can read this cache: call attach again")
        return tuple(map(self._by_position, super().update(key_states, value_states)))

    def get_seq_length(self) -> int:
        dropped = 0 if self.places is None else self.span - self.places.shape[1]
        return super().get_seq_length() + dropped

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        if self.places is not None:
            self.places = self.places.index_select(0, beam_idx.to(self.places.device))

    def reset(self) -> None:
        self.keys = self.values = self.places = None
        self.span, self.is_initialized = 0, False

    def _by_position(self, stored: Tensor) -> Tensor:
        assert self.places is not None
        first, later = stored.tensor_split([self.places.shape[1]], 2)
        spread = first.new_zeros(*first.shape[:2], self.span + 1, first.shape[3])
        spread = spread.scatter(2, self.places.long()[:, None, :, None].expand_as(first), first)
        return torch.cat([spread[:, :, :-1], later], 2)
