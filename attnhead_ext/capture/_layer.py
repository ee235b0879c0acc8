"""The places where a model attends: their heads' names, their modules, and the hooks on them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnhead_ext import spec
from attnhead_ext.autograd import Checkpoints, enclosing_checkpoints
from attnhead_ext.capture._call import Activations
from attnhead_ext.capture._layout import CallArguments, Kind
from attnhead_ext.capture._shards import GatheredArguments, is_dtensor, meshes_of
from attnhead_ext.compat import stored

# An edit keeps no state: checkpointing applies it again, maybe after its session has closed.
Edit = Callable[[Activations], Activations]
Names = str | Iterable[str]

# Where each adapter keeps its layers on a module.
ATTRIBUTE, INTERCEPTOR = "_attnhead_layer", "_attnhead_interceptor"
_OF_THIS_PROCESS = ("hooks", "views", "logs", "mesh")


@stored
@dataclass(eq=False)
class Layer:
    """It lives on the model, and all views of that share it. A copy has no hooks or views."""

    kind: Kind | None  # None until a call shows it
    built: int  # how many heads it had before any pruning
    heads: tuple[int, ...]  # the numbers of those that are left
    kinds_by_depth: tuple[Kind, ...] = ()  # on the example
    # Whether cross-attention has the queries of the self-attention before it. None if unknown.
    shares_queries: bool | None = None
    # Pruned, but the model's code still has every head, with zeros for those that are gone.
    is_full_width: bool = False
    # Those of the open sessions, in the order of their stages.
    hooks: list[tuple[int, Callable[[Activations], Edit | None]]] = field(default_factory=list)
    views: "WeakSet[Any]" = field(default_factory=WeakSet)
    logs: "WeakSet[_Log]" = field(default_factory=WeakSet)  # of the checkpoints that still live
    mesh: Any = None  # the ranks that share its heads, if an example showed some

    @property
    def is_pruned(self) -> bool:
        return len(self.heads) != self.built

    @property
    def awaits_backward(self) -> bool:
        """Whether a checkpoint has yet to apply some edit again."""
        return any(log.backward_pass is None and any(log.calls) for log in self.logs)

    def at_full_width(self, out: Tensor, dim: int) -> Tensor:
        """From the outputs of the heads that are left."""
        return spec.scatter_runs(out, dim, spec.runs_of(self.heads, self.built))

    def names_only(self) -> "Layer":
        """A copy for a result, which names its heads as they are now."""
        return Layer(self.kind, self.built, self.heads)

    def edited(self, arguments: CallArguments, out: Tensor, owner: nn.Module) -> Activations:
        """What the hooks make of a call. A recomputation gets its forward pass's edits instead."""
        activations = given = Activations(arguments, out, {}, {})
        checkpoints = None if is_dynamo_compiling() else enclosing_checkpoints()
        edits = None if checkpoints is None else _replayed(checkpoints, self)
        is_watched = bool(self.hooks if edits is None else edits)
        gathered = self._with_all_heads(arguments, out, owner) if is_watched else None
        activations = activations if gathered is None else gathered.activations()
        for edit in edits or ():
            activations = edit(activations)
        if edits is None:
            edits = []
            for _, hook in tuple(self.hooks):
                if (new := hook(activations)) is not None:
                    activations = new(activations)
                    edits.append(new)
        for checkpoint in () if checkpoints is None else checkpoints.in_forward:
            log = vars(checkpoint).setdefault(_LOGS, {}).setdefault(self, _Log())
            log.calls.append(edits)
            self.logs.add(log)
        if gathered is None:
            return activations
        return gathered.own_part(activations) if edits else given

    def _with_all_heads(
        self, arguments: CallArguments, out: Any, owner: nn.Module
    ) -> GatheredArguments | None:
        """None if this rank has them all."""
        if is_dtensor(out):
            return GatheredArguments(arguments, out, out.device_mesh)
        if len(self.heads) == out.shape[2]:
            return None
        mesh = self.mesh or next(meshes_of(owner), None)
        if mesh is None or len(self.heads) != mesh.size() * out.shape[2]:
            raise NotImplementedError(
                f"{type(owner).__name__} was attached with {len(self.heads)} heads, but attends "
                f"with {out.shape[2]}"
            )
        return GatheredArguments(arguments, out, mesh)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in _OF_THIS_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, hooks=[], views=WeakSet(), logs=WeakSet())


@stored
class Site(NamedTuple):
    path: str
    module: nn.Module
    layer: Layer

    def is_installed(self) -> bool:
        own = vars(self.module)
        return self.layer in (own.get(ATTRIBUTE), *getattr(own.get(INTERCEPTOR), "layers", ()))

    def is_in(self, model: nn.Module) -> bool:
        try:
            return model.get_submodule(self.path) is self.module and self.is_installed()
        except AttributeError:
            return False


def parse_name(name: str) -> tuple[int, int]:
    if not isinstance(name, str):
        raise TypeError(f'a head\'s name is {name!r}, and must be a string such as "5.10"')
    match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", name)
    if match is None:
        raise ValueError(f'{name!r} is no head\'s name, which is "layer.head", such as "5.10"')
    return int(match[1]), int(match[2])


def names_of(layers: Sequence[Layer]) -> list[str]:
    return [f"{index}.{head}" for index, layer in enumerate(layers) for head in layer.heads]


def locate(layers: Sequence[Layer], name: str) -> tuple[int, int]:
    """Its layer, and its place among the heads that the layer has left."""
    index, head = parse_name(name)
    if index >= len(layers):
        raise ValueError(f"there is no head {name}: layers go from 0 to {len(layers) - 1}")
    layer = layers[index]
    if not layer.built:
        raise ValueError(f"there is no head {name}: block {index} has no attention")
    if head >= layer.built:
        raise ValueError(f"there is no head {name}: heads go from 0 to {layer.built - 1}")
    if head not in layer.heads:
        raise ValueError(f"there is no head {name}: it was pruned")
    return index, layer.heads.index(head)


def by_layer(layers: Sequence[Layer], names: Names) -> dict[int, list[int]]:
    """The places of these heads, each once."""
    chosen: dict[int, list[int]] = {}
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for index, place in sorted({locate(layers, name) for name in listed}):
        chosen.setdefault(index, []).append(place)
    return chosen


_LOGS = "_attnhead_logs"  # on torch's object for a checkpoint, so that they go when its graph does


@dataclass(eq=False)
class _Log:
    """The edits of each call that one layer made inside one checkpoint."""

    calls: list[list[Edit]] = field(default_factory=list)
    backward_pass: int | None = None
    replayed: int = 0  # in that backward pass, which may stop before the last call


def _replayed(checkpoints: Checkpoints, layer: Layer) -> list[Edit] | None:
    log: _Log | None = getattr(checkpoints.recomputing, _LOGS, {}).get(layer)
    if log is None:
        return None
    if log.backward_pass != checkpoints.backward_pass:
        log.backward_pass, log.replayed = checkpoints.backward_pass, 0
    log.replayed += 1
    return log.calls[(log.replayed - 1) % len(log.calls)]
