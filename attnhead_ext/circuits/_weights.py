"""What heads do, read from their weights alone (Elhage et al. 2021)."""

import math
from typing import Any

from torch import Tensor

from attnhead_ext.capture import Attachment, locate
from attnhead_ext.circuits._matrices import FoundWeights
from attnhead_ext.circuits._stream import widened
from attnhead_ext.nn import LowRank
from attnhead_ext.probing import HeadTable, grid_of, head_table

_LEFT_OUT = {
    "qk": "Approximate: rotary positions, and any norm on Q and K, are left out.",
    "ov": "Approximate: any gate or norm on V, or on the heads' outputs, is left out.",
}
_POST_NORM = "Approximate: this model's norms rescale the residual stream between layers."
_VOCABULARY_PER_STEP = 8192


def circuit(attached: Attachment, name: str, kind: str, processed: bool) -> LowRank:
    """`kind` is "qk" or "ov"."""
    index, place = locate(attached.layers, name)
    circuits = _Circuits(FoundWeights(attached, f"{kind}_circuit", [index]), processed)
    return (circuits.qk if kind == "qk" else circuits.ov)(index)[place]


def composition(attached: Attachment, name: str, kind: str, processed: bool) -> HeadTable:
    """|OV of an earlier head @ what this head reads| over the product of their norms."""
    if kind not in ("q", "k", "v"):
        raise ValueError(f"kind is {kind!r}, and must be 'q', 'k' or 'v'")
    index, place = locate(attached.layers, name)
    circuits = _Circuits(found := FoundWeights(attached, "composition", None), processed)
    reads = (circuits.ov if kind == "v" else circuits.qk)(index)[place]
    reads, projection = reads.mT if kind == "k" else reads, found.matrices(index, kind).projection
    notes, scores = [reads.note, _POST_NORM * found.reads_rescaled_stream(projection)], {}
    for earlier in found.senders_to(projection):
        writes = circuits.ov(earlier)
        reads = LowRank(reads.left.to(writes.left), reads.right.to(writes.left))
        scores[earlier] = (writes @ reads).norm() / (writes.norm() * reads.norm())
        notes.append(writes.note)
    chance = 1 / math.sqrt(reads.shape[-2])
    note = " ".join([f"Chance is about {chance:.3f}.", *filter(None, dict.fromkeys(notes))])
    title = f"{kind.upper()}-composition into {name}"
    return head_table(grid_of(attached.layers, scores), title, note, chance)


def copying(attached: Attachment, processed: bool) -> HeadTable:
    """sum(eigenvalues) / sum(|eigenvalues|) of W_E W_V W_O W_U, by way of W_O W_U W_E W_V."""
    circuits = _Circuits(found := FoundWeights(attached, "copying", None), processed)
    embedding, unembedding = found.vocabulary_ends()
    loop, scores = circuits.unembed_then_embed(embedding, unembedding), {}
    for index in found.senders_to(unembedding):
        ov = circuits.ov(index)
        if ov.shape[-2] == len(loop):  # cross-attention may read a stream of another width
            eigenvalues = (ov @ loop.to(ov.left)).eigenvalues()
            scores[index] = eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)
    note = (
        "1 if attending to a token raises its logit, and -1 if that lowers it. Only the direct "
        "path from embedding to logits counts, which misleads if a head reads an MLP's output."
    )
    return head_table(grid_of(attached.layers, scores), "copying", note)


class _Circuits:
    """With `processed`, norms' gains are folded in, and weights centred if those norms centre."""

    def __init__(self, found: FoundWeights, processed: bool) -> None:
        self._found, self._processed = found, processed

    def qk(self, layer: int) -> LowRank:
        """[heads, d_model, d_model]"""
        (W_Q, is_all_q), (W_K, is_all_k) = (self._reading(layer, site) for site in "qk")
        return LowRank(W_Q, W_K.mT, _LEFT_OUT["qk"] * (not (is_all_q and is_all_k)))

    def ov(self, layer: int) -> LowRank:
        found, (W_V, is_all_v) = self._found, self._reading(layer, "v")
        W_O, is_all, projection = found.matrices(layer, "out")
        if self._processed:
            W_O = found.gain_after(projection, layer).written_through(W_O)
            # Norms that centre do not see what a head writes along the mean.
            W_O = found.gain_before(found.matrices(layer, "v").projection).centred(W_O, -1)
        return LowRank(W_V, W_O, _LEFT_OUT["ov"] * (not (is_all_v and is_all)))

    def unembed_then_embed(self, embedding: Any, unembedding: Any) -> Tensor:
        """W_U W_E, [d_model, d_model]."""
        W_E, W_U = embedding.weight.detach(), unembedding.weight.detach()
        mean = widened(W_U.mean(0)) * self._processed  # a shift of all logits changes nothing
        pairs = zip(W_U.split(_VOCABULARY_PER_STEP), W_E.split(_VOCABULARY_PER_STEP), strict=True)
        loop: Any = sum((widened(u) - mean).T @ e.to(mean) for u, e in pairs)
        if not self._processed:
            return widened(loop)
        gain = self._found.gain_before(unembedding)
        return gain.centred(gain.read_through(loop), -1)

    def _reading(self, layer: int, site: str) -> tuple[Tensor, bool]:
        weights, is_all, projection = self._found.matrices(layer, site)
        if self._processed:
            weights = self._found.gain_before(projection).read_through(weights)
        return weights, is_all
