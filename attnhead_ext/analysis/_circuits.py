"""What heads do, read from their weights alone (Elhage et al. 2021)."""

import math
from typing import Any

from torch import Tensor

from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._norms import centred, gain, read_through, widened
from attnhead_ext.analysis._tables import HeadTable, head_table
from attnhead_ext.nn import LowRank

_ROTARY = "Approximate: rotary positions, and any norm on Q and K, are left out."
_POST_NORM = "Approximate: this family's norms rescale the residual stream between layers."
_VOCABULARY_PER_STEP = 8192


class Circuits:
    """With `processed`, norms' gains are folded in, and weights centred if those norms centre."""

    def __init__(self, attached: Attached, processed: bool, task: str) -> None:
        self._attached, self._processed, self._blocks = attached, processed, attached.blocks(task)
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
        index, place = self._attached.locate(name)
        reads = self.ov(index)[place] if kind == "v" else self.qk(index)[place]
        reads = reads.mT if kind == "k" else reads
        scores = {}
        for earlier, layer in enumerate(self._attached.layers[:index]):
            if layer.heads:
                writes = self.ov(earlier)
                reads = LowRank(reads.left.to(writes.left), reads.right.to(writes.left))
                scores[earlier] = (writes @ reads).norm() / (writes.norm() * reads.norm())
        chance = 1 / math.sqrt(reads.shape[-1])
        note = f"Chance is about {chance:.3f}. "
        note += _ROTARY * (self._family.rotary and kind != "v")
        note += _POST_NORM * (self._family.first_norm is not None)
        title = f"{kind.upper()}-composition into {name}"
        return head_table(self._attached.grid(scores), title, note.strip(), chance)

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
        return head_table(self._attached.grid(scores), "copying", note)

    def _weights(self, index: int) -> list[Tensor]:
        block, family = self._blocks[index], self._family
        *reading, W_O = map(widened, block.weights())
        if not self._processed:
            return [x.clone() for x in (*reading, W_O)]
        if family.first_norm is None:
            norm = block.module.get_submodule(family.norm)
        elif index == 0:
            norm = self._base.get_submodule(family.first_norm)
        else:
            norm = self._blocks[index - 1].module.get_submodule(family.norm)
        if block.out_norm is not None:
            W_O = W_O * gain(block.out_norm)
        return [*(read_through(norm, x) for x in reading), centred(norm, W_O, -1).clone()]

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
