"""What heads do, read from their weights alone (Elhage et al. 2021)."""

import math
from typing import Any

from torch import Tensor, nn

from attnhead_ext.capture import Attachment, blocks_of, locate
from attnhead_ext.circuits._norms import centred, gain, read_through, widened
from attnhead_ext.nn import LowRank
from attnhead_ext.probing import HeadTable, grid_of, head_table

_ROTARY = "Approximate: rotary positions, and any norm on Q and K, are left out."
_POST_NORM = "Approximate: this family's norms rescale the residual stream between layers."
_VOCABULARY_PER_STEP = 8192
_MEMORY = "encoder"  # the stack whose output cross-attention reads


class Circuits:
    """With `processed`, norms' gains are folded in, and weights centred if those norms centre."""

    def __init__(self, attached: Attachment, processed: bool, task: str) -> None:
        self._attached, self._processed, self._blocks = (
            attached,
            processed,
            blocks_of(attached, task),
        )
        self._family, self._base = self._blocks[0].family, attached.model.base_model

    def qk(self, index: int) -> LowRank:
        """[heads, d_model, d_model]"""
        W_Q, W_K, _, _ = self._weights(index)
        return LowRank(W_Q, W_K.mT, _ROTARY * self._family.rotary)

    def ov(self, index: int) -> LowRank:
        _, _, W_V, W_O = self._weights(index)
        return LowRank(W_V, W_O)

    def composition(self, name: str, kind: str) -> HeadTable:
        """|OV of an earlier head @ what this head reads| over the product of their norms."""
        if kind not in ("q", "k", "v"):
            raise ValueError(f"kind is {kind!r}, and must be 'q', 'k' or 'v'")
        index, place = locate(self._attached.layers, name)
        reads = self.ov(index)[place] if kind == "v" else self.qk(index)[place]
        reads = reads.mT if kind == "k" else reads
        scores = {}
        own = self._blocks[index]
        stack = _MEMORY if own.layer.kind == "cross" and kind != "q" else own.stack
        for earlier, block in enumerate(self._blocks[:index]):
            if block.layer.heads and block.stack == stack:
                writes = self.ov(earlier)
                reads = LowRank(reads.left.to(writes.left), reads.right.to(writes.left))
                scores[earlier] = (writes @ reads).norm() / (writes.norm() * reads.norm())
        chance = 1 / math.sqrt(reads.shape[-1])
        note = f"Chance is about {chance:.3f}. "
        note += _ROTARY * (self._family.rotary and kind != "v")
        note += _POST_NORM * (self._family.first_norm is not None)
        title = f"{kind.upper()}-composition into {name}"
        return head_table(grid_of(self._attached.layers, scores), title, note.strip(), chance)

    def copying(self) -> HeadTable:
        """sum(eigenvalues) / sum(|eigenvalues|) of W_E W_V W_O W_U, by way of W_O W_U W_E W_V."""
        loop, scores = self._unembed_then_embed(), {}
        for index, layer in enumerate(self._attached.layers):
            if layer.heads:
                ov = self.ov(index)
                eigenvalues = (ov @ loop.to(ov.left)).eigenvalues()
                scores[index] = eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)
        note = (
            "1 if attending to a token raises its logit, and -1 if that lowers it. Only the direct "
            "path from embedding to logits counts, which misleads if a head reads an MLP's output."
        )
        return head_table(grid_of(self._attached.layers, scores), "copying", note)

    def _weights(self, index: int) -> list[Tensor]:
        block = self._blocks[index]
        W_Q, W_K, W_V, W_O = weights = [*map(widened, block.weights())]
        if not self._processed:
            return [x.clone() for x in weights]
        norm = of_keys = self._norm_before(index)
        if block.layer.kind == "cross":
            path, last = (
                block.family.memory_norm,
                [x for x in self._blocks if x.stack == _MEMORY][-1],
            )
            of_keys = self._base.get_submodule(path) if path else last.stream_norms[-1]
        if block.out_norm is not None:
            W_O = W_O * gain(block.out_norm)
        reading = read_through(norm, W_Q), read_through(of_keys, W_K), read_through(of_keys, W_V)
        return [*reading, centred(norm, W_O, -1).clone()]

    def _norm_before(self, index: int) -> nn.Module:
        """The one that a layer's queries come from."""
        block, family = self._blocks[index], self._blocks[index].family
        if family.first_norm is None:
            return block.module.get_submodule(family.norm)
        if block.layer.kind == "cross":
            return block.stream_norms[0]
        if index > 0 and self._blocks[index - 1].stack == block.stack:
            return self._blocks[index - 1].stream_norms[-1]
        first: nn.Module = self._base.get_submodule(family.first_norm.format(stack=block.stack))
        return first

    def _unembed_then_embed(self) -> Tensor:
        """W_U W_E, [d_model, d_model]."""
        model, last_norm = self._attached.model, self._family.last_norm
        if last_norm is None or model.get_output_embeddings() is None:
            raise NotImplementedError(
                "copying needs logits that are a linear map of the residual stream, which a "
                f"{type(model).__name__} of the {self._attached.family} family has not"
            )
        W_E = model.get_input_embeddings().weight.detach()
        W_U = model.get_output_embeddings().weight.detach()
        mean = widened(W_U.mean(0)) * self._processed  # a shift of all logits changes nothing
        pairs = zip(W_U.split(_VOCABULARY_PER_STEP), W_E.split(_VOCABULARY_PER_STEP), strict=True)
        loop: Any = sum((widened(u) - mean).T @ e.to(mean) for u, e in pairs)
        norm = self._base.get_submodule(last_norm)
        return centred(norm, read_through(norm, loop), -1) if self._processed else widened(loop)
