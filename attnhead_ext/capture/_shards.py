"""Models that lie on several ranks. Hooks see all heads, as on one device, and on every rank.

Under tensor parallelism a rank attends with only its own heads. While hooks are on, the ranks
gather those, each runs the hooks on all, and each goes on with its own part of the result.
"""

import gc
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnhead_ext.capture._call import Activations
from attnhead_ext.capture._layout import CallArguments
from attnhead_ext.spec import Problem

Item = TypeVar("Item")


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_dtensor(x: object) -> bool:
    return hasattr(x, "device_mesh")


def is_sharded(model: nn.Module) -> bool:
    """By FSDP, which leaves some weights whole between runs, or by tensor parallelism."""
    return _has_ranks() and (is_fully_sharded(model) or any(map(is_dtensor, model.parameters())))


def is_fully_sharded(model: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule  # which is slow to import

    return any(isinstance(x, FSDPModule) for x in model.modules())


def is_data_parallel(model: nn.Module) -> bool:
    return _wrapper_of(model) is not None


def _wrapper_of(model: nn.Module) -> Any:
    """DistributedDataParallel leaves no mark on the model, so we look among all objects."""
    objects = gc.get_objects() if _has_ranks() else []
    wrappers = (x for x in objects if issubclass(type(x), nn.parallel.DistributedDataParallel))
    return next((x for x in wrappers if any(own is model for own in x.modules())), None)


class DataParallelRanks:
    """Those that run the same model on examples of their own. There may be only this one."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: list[Any] = []  # a gathering in each in turn reaches all ranks
        self._runs_together = _has_ranks() and is_fully_sharded(model)
        if self._runs_together:
            for module in model.modules():
                getattr(module, "reshard", lambda: None)()
            # Tensor parallelism adds a dimension to the meshes of the weights that it splits.
            meshes = (x.device_mesh for x in model.parameters() if is_dtensor(x))  # type: ignore[attr-defined]
            self._groups = min(meshes, key=lambda x: x.ndim).get_all_groups()
        elif (wrapper := _wrapper_of(model)) is not None:
            self._groups = [wrapper.process_group]

    def from_all(self, own: Item) -> list[Item]:
        items = [own]
        for group in self._groups:
            lists: list[Any] = [None] * group.size()
            dist.all_gather_object(lists, items, group)
            items = [x for of_rank in lists for x in of_rank]
        return items

    def in_step(self, batches: Iterable[Item]) -> Iterator[tuple[Item, bool]]:
        """Each with whether it counts. FSDP needs all ranks for each run, so one that has fewer
        batches than another goes on with its last."""
        if not self._runs_together:
            yield from ((batch, True) for batch in batches)
            return
        remaining, latest = iter(batches), list[Item]()
        while True:
            own = [*islice(remaining, 1)]
            states = self.from_all((len(own), len(latest := own or latest)))
            if not any(has_new for has_new, _ in states):
                return
            if not all(has_any for _, has_any in states):
                raise ValueError("under FSDP, every rank needs at least one batch")
            yield latest[0], bool(own)


def meshes_of(module: nn.Module) -> Iterator[Any]:
    """As it runs: the lines of ranks over which its weights are still split."""
    weights: list[Any] = [x for x in module.parameters() if is_dtensor(x)] if _has_ranks() else []
    for weight in weights:
        if weight.device_mesh.ndim == 1 and not weight.placements[0].is_replicate():
            yield weight.device_mesh


def differs_between_ranks(x: Tensor, mesh: Any) -> bool:
    shapes: list[Any] = [None] * mesh.size()
    dist.all_gather_object(shapes, x.shape, mesh.get_group())
    if len(set(shapes)) > 1:
        raise NotImplementedError("tensor parallelism must give every rank as many heads")
    parts = _gathered(x[None], mesh, 0)
    return not torch.equal(parts, parts[:1].expand_as(parts))


def _gathered(x: Any, mesh: Any, dim: int) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    if not is_dtensor(x):
        x = DTensor.from_local(x.contiguous(), mesh, [Shard(dim)])
    return x.full_tensor()  # type: ignore[no-any-return]


def _own_part(x: Tensor, mesh: Any, like: Any) -> Tensor:
    """Of the heads, which are in dimension 2. Its gradient is gathered again."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    whole = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if is_dtensor(like):
        return whole.redistribute(placements=like.placements)
    return whole.redistribute(placements=[Shard(2)]).to_local()


class GatheredArguments:
    """A rank's call, with the heads of all ranks."""

    def __init__(self, own: CallArguments, out: Any, mesh: Any) -> None:
        self._own, self._own_out, self._mesh = own, out, mesh
        # Whoever asks first may have switched gradients off.
        self.problem = cache(torch.set_grad_enabled(torch.is_grad_enabled())(self._problem))

    def activations(self) -> Activations:
        return Activations(self, _gathered(self._own_out, self._mesh, 2), {}, {})

    def own_part(self, edited: Activations) -> Activations:
        count = self._own_out.shape[2]
        first = 0 if is_dtensor(self._own_out) else self._mesh.get_local_rank() * count
        inputs = {site: x[:, :, first : first + count] for site, x in edited.inputs.items()}
        patterns = {at - first: x for at, x in edited.patterns.items() if 0 <= at - first < count}
        out = _own_part(edited.out, self._mesh, self._own_out)
        changes = (
            x._replace(factors=x.factors[first : first + count]) for x in edited.reweightings
        )
        return Activations(self._own, out, inputs, patterns, tuple(changes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def _problem(self, may_pack: bool = True) -> Problem:
        problem = self._own.problem(may_pack)
        if not is_dtensor(problem.q):  # ranks may share a KV head
            group = problem.q.shape[-3] // problem.k.shape[-3]
            k, v = (x.repeat_interleave(group, -3) for x in (problem.k, problem.v))
            problem = problem._replace(k=k, v=v)
            problem = problem._replace(mask=problem.dense_mask(), mask_cells=None, mask_bits=None)

        def whole(x: Tensor | None, dim: int | None) -> Tensor | None:
            if is_dtensor(x):
                return _gathered(x, self._mesh, 0)
            if x is None or dim is None or is_dtensor(problem.q):
                return x
            has_heads = dim < x.ndim and x.shape[dim] == problem.q.shape[-3]
            return _gathered(x, self._mesh, dim) if has_heads else x

        return problem.with_tensors([*map(whole, problem.tensors(), problem.heads_dims())])
