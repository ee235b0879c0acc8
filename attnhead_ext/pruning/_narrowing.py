"""Pruning under code that we do not know. A projection loses features, but keeps its width for the
model: it gathers its inputs from that, and scatters its outputs to it, between zeros."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from attnhead_ext import spec
from attnhead_ext.capture import records
from attnhead_ext.compat import stored
from attnhead_ext.nn import keep_heads
from attnhead_ext.probing import is_transposed


def dims_of(projection: nn.Module, side: str) -> dict[str, int]:
    """The parameters that have the features of INPUTS or OUTPUTS, each with their dimension."""
    of_weight = {"weight": int((side == records.INPUTS) != is_transposed(projection))}
    return of_weight | {"bias": 0} if side == records.OUTPUTS else of_weight


def features_of(projection: Any, side: str) -> Sequence[int]:
    """Those that are left, by their places in the full width."""
    if side in records.records_of(projection):
        return records.records_of(projection)[side].indices
    return range(projection.weight.shape[dims_of(projection, side)["weight"]])


def narrow(projection: Any, side: str, features: Sequence[int]) -> None:
    """Leaves only these. `in_features` and `out_features` stay, so that adapters fit around it."""
    before, kept = features_of(projection, side), records.records_of(projection).get(side)
    if side == records.INPUTS and is_transposed(projection):  # whose code cannot take none
        features = features or before[:1]
    if len(features) == len(before):
        return
    places = {feature: place for place, feature in enumerate(before)}
    for name, dim in dims_of(projection, side).items():
        keep_heads(projection, name, dim, [places[x] for x in features], 1)
    if side == records.OUTPUTS and is_transposed(projection):
        projection.nf = len(features)
    width = len(before) if kept is None else sum(size for _, size in kept.runs)
    records.record(projection, side, features, width)
    runs, handle = records.records_of(projection)[side].runs, f"_{side}_hook"
    if kept is not None:
        vars(projection)[handle].remove()
    if side == records.INPUTS:
        hook = projection.register_forward_pre_hook(Gather(runs))
    else:
        hook = projection.register_forward_hook(Scatter(runs), prepend=True)
    vars(projection)[handle] = hook


# These have their own runs, since quantization moves hooks to a new module.


@stored
@dataclass(frozen=True)
class Gather:
    runs: spec.Runs

    def __call__(self, _: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return spec.gather_runs(given[0], -1, self.runs), *given[1:]


@stored
@dataclass(frozen=True)
class Scatter:
    runs: spec.Runs

    def __call__(self, _: nn.Module, __: object, out: Tensor) -> Tensor:
        return spec.scatter_runs(out, -1, self.runs)
