"""Effects to first order: a change of the heads' values, times the metric's gradient there."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from attnhead_ext.capture import AttentionCall, Hook
from attnhead_ext.circuits._comparison import Comparison, with_progress
from attnhead_ext.circuits._snapshot import Snapshot
from attnhead_ext.probing import (
    Change,
    Gate,
    Intervention,
    Staged,
    differentiating,
    gradients,
    new_gate,
)
from attnhead_ext.spec import checked_count

METHODS, STEPS = ("gradient", "integrated"), 8
_MOST_STEPS = 1024


def points_of(method: str, steps: int | None, methods: tuple[str, ...]) -> list[float]:
    """Where the gradient is taken, from 0 at the inputs to 1 at the source."""
    if method not in methods:
        raise ValueError(f"method is {method!r}, and must be one of {', '.join(methods)}")
    if method != "integrated":
        if steps is not None:
            raise ValueError("steps goes with method 'integrated'")
        return [0]
    steps = checked_count("steps", STEPS if steps is None else steps, least=1)
    if steps > _MOST_STEPS:
        raise ValueError(f"steps must be at most {_MOST_STEPS:,}: each runs the model once more")
    return [(step + 0.5) / steps for step in range(steps)]


class Estimator:
    def __init__(self, comparison: Comparison, points: list[float]) -> None:
        self._comparison, self._own, self._has_change = comparison, None, False
        if points != [0]:
            self._own = Snapshot(comparison.source.site)
            comparison.run(self._own.note)

    @torch.no_grad()
    def change(self, call: AttentionCall) -> Tensor:
        """The source's values less the inputs', at `positions`."""
        source, tokens = self._comparison.source, self._comparison.tokens(call)
        if self._own is None:
            change = source.at(call) - call.activations.read(source.written_site)
        else:
            change = source.at(call) - self._own.at(call)
            self._has_change |= bool(change.any())
        return change if tokens is None else change.where(tokens[..., None, None], 0)

    @contextmanager
    def scored_at(self, point: float, *hooks: Hook | Staged) -> Iterator[Tensor]:
        """The metric's mean, to be differentiated inside the block."""
        comparison, blender = self._comparison, self._comparison.blender
        with differentiating(comparison.attached.model):
            with blender.at(point) if point else nullcontext(None) as arguments:
                outputs = comparison.run(*hooks, arguments=arguments)
            if self._has_change and not blender.has_blended:
                raise NotImplementedError(
                    "inputs and source differ in no embedding and in no float argument, so there "
                    "is nothing to integrate over. Use another method"
                )
            score = comparison.score(outputs)
            del outputs  # logits are large
            if not score.requires_grad:
                raise ValueError("the metric has no gradient, so only method 'exact' can take it")
            yield score


def estimated_effects(comparison: Comparison, points: list[float]) -> dict[int, Tensor]:
    estimator, site = Estimator(comparison, points), comparison.source.written_site
    gates: list[Gate] = []

    def towards_the_source(call: AttentionCall, _: object) -> Change:
        change, out = estimator.change(call), call.activations.out
        gates.append(gate := new_gate(call.layer, out, out.shape[2:3], 0))
        return lambda values: values + gate.leaf[:, None] * change

    gating = Intervention(None, site, towards_the_source, stage=comparison.source.stage)
    effects: dict[int, Tensor] = {}
    for point in with_progress(points, "Integrating"):
        gates.clear()
        with estimator.scored_at(point, gating) as score:
            found = gradients(comparison.attached.model, score, gates, keep_graph=False)
        for gate, gradient in zip(gates, found, strict=True):  # a layer's depths share its heads
            effects[gate.layer] = effects.get(gate.layer, 0) + gradient / len(points)
    return effects
