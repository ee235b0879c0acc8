"""The cache that `Heads.cache` and `Heads.compress` return."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import Cache

from attnhead_ext.caches import _text
from attnhead_ext.caches._cache_layer import CacheLayer
from attnhead_ext.caches._cache_plan import CachePlan, KeptTable
from attnhead_ext.caches._paged_call import NewTokens
from attnhead_ext.caches._pool import sent_to
from attnhead_ext.capture import Generation, OwnCache, current_generation
from attnhead_ext.compat import stored, torch_internals, transformers_internals


@stored
class HeadCache(OwnCache, Cache):
    """A transformers cache in which each KV head holds only its own tokens, in pages."""

    layers: list[CacheLayer]  # type: ignore[assignment]
    recalls: Sequence[float] = ()  # what `compress` measured, for each sequence
    _expected: Tensor | None = None

    def __init__(self, layers: list[CacheLayer], tabulate: KeptTable) -> None:
        super().__init__(layers=list(layers))
        self._tabulate = tabulate
        self._pieces: list[_text.Piece] = []

    @staticmethod
    def of(plans: Sequence[CachePlan], tabulate: KeptTable) -> "HeadCache":
        return HeadCache([CacheLayer(plan) for plan in plans], tabulate)

    @property
    def nbytes(self) -> int:
        """The memory held for K and V, with the pages that it shares with its copies."""
        pages = sum(layer.table.nbytes for layer in self.layers if layer.table is not None)
        return pages + sum(x.nbytes for layer in self.layers for x in layer.channels or ())

    @property
    def kept(self) -> Tensor:
        """A table: the share of the tokens seen that each head still has."""
        return self._tabulate([layer.shares() for layer in self.layers])

    @property
    def recall(self) -> float | None:
        """Of what the full cache recalls of the context, the share that this one does.

        For a batch it is that of the worst sequence. None unless `compress` made the cache, and NaN
        if it could not be measured.
        """
        return (
            float(torch.tensor(self.recalls, dtype=torch.float64).min()) if self.recalls else None
        )

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def start_after(self, ids: Tensor) -> None:
        """For a new cache whose layers are filled directly."""
        self._pieces = [(0, ids.clone())]
        for layer in self.layers:
            layer.seen = 0 if layer.plan.heads else ids.shape[1]

    def expect(self, ids: Tensor) -> None:
        self._expected = ids

    def copy(self) -> "HeadCache":
        """One that goes on by itself from here. The tokens so far are shared, not copied."""
        copy = HeadCache([layer.copied() for layer in self.layers], self._tabulate)
        copy.recalls, copy._pieces = self.recalls, list(self._pieces)
        return copy

    def __copy__(self) -> "HeadCache":
        return self.copy()

    def __deepcopy__(self, _: object) -> "HeadCache":
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        """Without the ids of tokens that were taken back."""
        return vars(self) | {"_pieces": [(0, self._ids())], "_expected": None}

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, None]]:
        """As transformers' DynamicCache: each layer's K and V, [batch, kv heads, tokens, dim]."""
        return ((*layer.whole_keys_and_values(), None) for layer in self.layers)

    def __repr__(self) -> str:
        recall = "" if self.recall is None else f", recall {self.recall:.0%}"
        return (
            f"HeadCache({self.get_seq_length():,} tokens in {self.nbytes / 2**20:,.1f} MiB{recall})"
        )

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        if layer_idx >= len(self.layers):
            raise ValueError(f"the cache is of a model with only {len(self.layers)} layers")
        new = (_new_tokens_outside_graphs if is_dynamo_compiling() else HeadCache._new_tokens)(
            self, key_states, value_states, layer_idx
        )
        return new, new

    def _new_tokens(self, k: Tensor, v: Tensor, layer: int) -> NewTokens:
        if layer == 0:
            self._note_tokens(k)
        return NewTokens(self.layers[layer], k, v)

    def _note_tokens(self, k: Tensor) -> None:
        """Each piece is kept with its position, since the call may yet be refused."""
        ids, self._expected, shape = self._expected, None, (k.shape[0], k.shape[2])
        if ids is None or ids.shape != shape:
            ids = k.new_full(shape, _text.UNKNOWN, dtype=torch.long)
        self._forget_from(seen := self.layers[0].seen)
        self._pieces.append((seen, ids.clone()))

    def _forget_from(self, position: int) -> None:
        while self._pieces and self._pieces[-1][0] >= position:
            self._pieces.pop()

    def _ids(self) -> Tensor:
        """[batch, tokens seen]"""
        self._forget_from(seen := self.get_seq_length())
        return _text.joined(self._pieces, max(self._batch(), 1), seen)

    @torch_internals.not_compiled
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        seen = self.get_seq_length()
        if any(layer.seen != seen for layer in self.layers):
            raise RuntimeError(
                "a call stopped halfway, and only some of the cache's layers have its tokens. "
                "To come back after an error, keep a copy() from before"
            )
        return seen + query_length, 0

    def require_continued_by(self, generation: Generation) -> None:
        seen, given, prompt = self.get_seq_length(), generation.given or 0, generation.prompt or 0
        if not generation.uses_cache:
            raise ValueError("generate was given a cache, and use_cache is False")
        if 0 < seen >= prompt:  # generate would feed it the wrong tokens
            raise ValueError(
                f"the cache has seen {seen} tokens, and generate was given {prompt}. Give it all "
                "of those, and then at least one more. To ask again, use a copy() of the cache"
            )
        if generation.has_drafts and seen + given > prompt:
            raise ValueError(
                f"with drafts, generate feeds the cache's {seen} tokens to it again. Give it only "
                "the new ids, with an attention_mask that covers the cached ones too"
            )
        if seen > 0:
            _text.require_same_text(self._ids(), generation)

    def reset(self) -> None:
        super().reset()
        self.recalls, self._pieces = (), []

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` tokens."""
        if (count := -operator.index(tokens_to_remove)) < 0:
            raise ValueError(f"crop got {-count}, and takes minus the number of tokens to remove")
        count = min(count, seen := self.get_seq_length())
        if count > (most := seen - max(layer.shortest for layer in self.layers)):
            raise ValueError(
                f"a crop of {count} tokens needs some that the cache has dropped; the most is "
                f"{most}. To come back to a point, keep a copy() from there"
            )
        for layer in self.layers if count else ():
            layer.remove_last(count)
            layer.trim()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(torch.arange(self._batch(), device="cpu").repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(indices)
        for layer in self.layers:
            layer.trim()

    def _batch(self) -> int:
        return max(len(layer.padding) for layer in self.layers)

    def _select(self, indices: Tensor | Sequence[int]) -> None:
        if batch := self._batch():
            index = torch.as_tensor(indices, device="cpu")
            sequences = torch.arange(batch, device="cpu")[index].tolist()
            if not sequences:
                raise ValueError("no sequence would be left: use reset() to empty the cache")
            ids = self._ids()
            self._pieces = [(0, ids.index_select(0, sent_to(ids.device, sequences)))]
            if len(self.recalls) == batch:
                self.recalls = [self.recalls[x] for x in sequences]
            for layer in self.layers:
                layer.select(sequences)


# As a decorator, this would slow every layer of every step that is not compiled.
_new_tokens_outside_graphs = torch_internals.not_compiled(HeadCache._new_tokens)


def _require_stated_generation() -> None:
    if current_generation() is None:
        raise RuntimeError(
            "only an attached model's own generate can check that its tokens go on from this "
            "cache. Attach the model that generates, and call model.generate after that"
        )


transformers_internals.when_given_to_generate(HeadCache, _require_stated_generation)
