"""One run of a model. It keeps each layer's queries and keys, from which any weight follows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext import autograd, spec
from attnhead_ext.capture import Arguments, Attachment, AttentionCall, locate, names_of, text_model
from attnhead_ext.probing import Ablation, hidden_runs, observe
from attnhead_ext.spec import Problem
from attnhead_ext.viewer._documents import Document
from attnhead_ext.viewer._sides import with_leading_tokens

_WEIGHTS_PER_STEP = 1 << 22


class StoredLayer(NamedTuple):
    problem: Problem  # without values
    query_side: int
    key_side: int


class Reading:
    def __init__(
        self,
        attached: Attachment,
        document: Document,
        off: Sequence[str] = (),
        only_layer: int | None = None,
    ) -> None:
        """The heads named in `off` are ablated."""
        self.attached, self.sides, self._only_layer = attached, document.sides, only_layer
        self.layers: dict[int, StoredLayer] = {}  # those whose queries and keys are the tokens
        self.logits: Tensor | None = None  # [tokens or 1, classes]
        with torch.no_grad(), Ablation(attached, off).applied():
            self._run(document.inputs)
        if not self.layers and names_of(attached.layers):
            raise NotImplementedError("no layer's queries and keys are the input's tokens")

    def locate(self, name: str) -> tuple[StoredLayer, int]:
        index, place = locate(self.attached.layers, name)
        if index not in self.layers:
            raise ValueError(f"the queries and keys of head {name} are not the input's tokens")
        return self.layers[index], place

    def row(self, name: str, query: int, scope: str = "head") -> Tensor:
        """[keys]: this head's, or the mean of its "layer" or of "all" with the same sides."""
        layer, _ = self.locate(name)
        if scope == "head":
            return autograd.chosen_pattern(self._of_head(name), None, [query])[0, 0, 0]
        if scope not in ("layer", "all"):
            raise ValueError(f"there is no scope {scope!r}")
        alike = [
            x for x in self.layers.values() if x is layer or (scope == "all" and x[1:] == layer[1:])
        ]
        return torch.cat([self.rows(x, [query])[:, 0].cpu() for x in alike]).mean(0)

    def rows(self, layer: StoredLayer, queries: Sequence[int]) -> Tensor:
        """[heads, queries, keys]"""
        return autograd.chosen_pattern(layer.problem, None, queries)[0].float()

    def cells(self, name: str, queries: range, keys: range, pool: int) -> Tensor:
        """Each is the weight on `pool` keys, as the mean of `pool` queries.

        It is attention's output, where a key's value marks its cell. So no pattern is ever whole.
        """
        problem = self._of_head(name)
        key = torch.arange(keys.start, keys.stop, device=problem.k.device)
        marks = problem.k.new_zeros(1, 1, problem.keys, -(-len(keys) // pool))
        marks[0, 0, key, (key - keys.start) // pool] = 1
        sums, _ = autograd.attend(problem._replace(v=marks), needs_lse=False)
        sums = sums[0, 0, queries.start : queries.stop]
        padded = pad(sums, (0, 0, 0, -len(sums) % pool), value=torch.nan)
        return torch.unflatten(padded, 0, (-1, pool)).nanmean(1)

    def weighed(
        self, query_side: int, query: int, key_side: int, shares: Tensor
    ) -> dict[str, float]:
        """In every head that has them: the sum of a query's weights, each times its key's share."""
        found: dict[str, float] = {}
        for index, layer in self.layers.items():
            if (layer.query_side, layer.key_side) == (query_side, key_side):
                sums = self.rows(layer, [query])[:, 0].cpu() @ shares
                names = (f"{index}.{head}" for head in self.attached.layers[index].heads)
                found |= dict(zip(names, sums.tolist(), strict=True))
        return found

    def largest(self, name: str, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's largest weights and their keys, [queries, count], and its others' sum."""
        problem, parts = self._of_head(name), []
        rows, step = range(problem.q.shape[2]), max(_WEIGHTS_PER_STEP // problem.keys, 1)
        for first in rows[::step]:
            pattern = autograd.chosen_pattern(problem, None, rows[first : first + step])[0, 0]
            weights, keys = pattern.topk(count)
            parts.append((weights, keys, pattern.sum(1) - weights.sum(1)))
        weights, keys, rest = (torch.cat(x).cpu() for x in zip(*parts, strict=True))
        return weights, keys, rest

    def _of_head(self, name: str) -> Problem:
        layer, place = self.locate(name)
        problem = spec.with_only_heads(layer.problem, [place])
        q, k, v = (x.to(problem.arithmetic) for x in problem[:3])
        return problem._replace(q=q, k=k, v=v)

    def _run(self, inputs: dict[str, Tensor]) -> None:
        arguments = self.attached.interface.for_last_logits(Arguments((), inputs))
        if arguments is None:
            text = text_model(self.attached, "view")
            return observe(
                self.attached, text.arguments(inputs["input_ids"]), self._store, text.model
            )
        with hidden_runs(self.attached, self._store):
            outputs = arguments.given_to(self.attached.model)
        if (logits := getattr(outputs, "logits", None)) is not None:
            self.logits = logits.flatten(0, -2)

    def _store(self, call: AttentionCall) -> None:
        """Of a layer that runs at several depths, the last."""
        is_in_tower = bool(self.sides[0].boxes) and call.layout.kind != "decoder"
        if self._only_layer not in (None, call.layer) or is_in_tower:
            return
        if call.activations.patterns or call.activations.reweightings:
            raise NotImplementedError(
                "the viewer shows the weights that Q and K give, so it cannot run inside reweight "
                "or a change of patterns. record(patterns=...) can"
            )
        problem, last = call.activations.problem(may_pack=False), len(self.sides) - 1
        self.sides = [
            with_leading_tokens(x, problem.q.shape[-2]) if not x.added else x for x in self.sides
        ]
        sides = {"encoder": (0, 0), "cross": (last, 0)}.get(call.layout.kind or "", (last, last))
        sizes = [1, *(len(self.sides[side].labels) for side in sides)]
        if [len(problem.q), problem.q.shape[2], problem.keys] == sizes:
            without_values = problem._replace(v=problem.k[..., :0], tokens_first=False)
            self.layers[call.layer] = StoredLayer(without_values, *sides)
