"""Keeping our own runs of a model from leaving a trace in it, such as in a cache or a counter."""

import operator
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from attnhead_ext import spec
from attnhead_ext.capture._runs import this_thread
from attnhead_ext.compat import torch_internals

_LEFT_ALONE = frozenset([*vars(nn.Module()), "forward"])  # which others may replace for a while
_LIBRARIES = ("torch", "transformers", "accelerate", "attnhead_ext")
_SCALARS = frozenset([int, float, bool, str, bytes, type(None)])
_being_preserved: dict[tuple[int, int], "_SavedModel"] = {}  # by thread and model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Afterwards its attributes and buffers are as they were.

    Inside another such block, it starts from that block's state, and leaves its own to be read.
    """
    if (outer := _being_preserved.get(key := (threading.get_ident(), id(model)))) is not None:
        # With another caller, a run of that block is still going on.
        if outer.has_own_code and outer.caller == this_thread.caller:
            outer.restore()
        yield
        return
    threads = set[int]()
    with model.register_forward_pre_hook(lambda *_: threads.add(threading.get_ident())):
        saved = _being_preserved[key] = _SavedModel(model, threads)
        try:
            yield
        finally:
            del _being_preserved[key]
            saved.restore()


class _SavedModel:
    def __init__(self, model: nn.Module, threads: set[int]) -> None:
        """`threads` gathers those that run it."""
        self._model, self._threads, self.caller = model, threads, this_thread.caller
        self.has_own_code = any(_package_of(x) not in _LIBRARIES for x in model.modules())
        self._save()

    def restore(self) -> None:
        """A model may set itself up in its first run, and its note of that must then stay. So must
        the effects of another thread's run, which cannot be told from ours."""
        if self._threads - {self.caller[0]} or not self._has_same_make():
            return self._save()
        for module, attributes in self._attributes:
            for name in vars(module).keys() - attributes.keys() - _LEFT_ALONE:
                del vars(module)[name]
            vars(module).update(attributes)
        for container, items in self._containers.values():
            if not _are_same(_items(container), items):
                _refill(container, items)
        with torch.inference_mode():  # in which tensors of either mode can be written
            for tensor, shape, before in self._tensors.values():
                if tensor.shape != shape:
                    tensor.data = before.to(tensor.device).expand(shape)
                elif not torch.equal(_bytes(spec.without_expansion(tensor)), _bytes(before)):
                    spec.without_expansion(tensor).copy_(before)

    def _save(self) -> None:
        self._threads.clear()
        self._parts, self._samples = self._parts_of_model(), self._samples_of_weights()
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: dict[int, tuple[Tensor, torch.Size, Tensor]] = {}
        for module in self._model.modules():
            package = _package_of(module)
            self._add([torch_internals.buffers_of(module)], package)
            if package != "torch":  # whose wrappers for many GPUs set themselves up as they run
                own = {name: x for name, x in vars(module).items() if name not in _LEFT_ALONE}
                self._attributes.append((module, own))
                self._add(own.values(), package)

    def _has_same_make(self) -> bool:
        samples = self._samples_of_weights()
        return (
            self._parts == self._parts_of_model()
            and len(samples) == len(self._samples)
            and all(map(torch.equal, samples, self._samples))
        )

    def _parts_of_model(self) -> tuple[int, ...]:
        """Our own hooks come and go, and do not count."""
        hooks = torch_internals.forward_hooks(self._model)
        foreign = sum(not str(getattr(x, "__module__", "")).startswith("attnhead") for x in hooks)
        return len([*self._model.modules()]), len([*self._model.parameters()]), foreign

    def _samples_of_weights(self) -> list[Tensor]:
        """The start of each. A write through `data` leaves no other sign."""
        weights = self._model.parameters() if self.has_own_code else ()
        plain = (x.detach() for x in weights if not is_lazy(x) and _is_plain(x) and x.numel())
        return [_bytes(x[(slice(4),) * x.ndim]).clone() for x in plain]

    def _add(self, values: Iterable[Any], package: str) -> None:
        values = list(values)
        for value in () if _SCALARS.issuperset(map(type, values)) else values:
            if id(value) in self._containers or id(value) in self._tensors:
                continue
            if type(value) is Tensor and _is_plain(value):
                copied = spec.without_expansion(value.detach()).to("cpu", copy=True)
                self._tensors[id(value)] = value, value.shape, copied
            elif isinstance(value, dict | list | set | deque):
                self._containers[id(value)] = value, _items(value)
                self._add(value.values() if isinstance(value, dict) else value, package)
            elif isinstance(value, tuple):
                self._add(value, package)
            elif _is_state(value, package):
                self._add([vars(value)], package)


def _is_state(value: Any, package_of_module: str) -> bool:
    """Other objects, such as a logger or a queue, may be in use elsewhere meanwhile."""
    if callable(value) or isinstance(value, Tensor) or not hasattr(value, "__dict__"):
        return False
    if any("Cache" in kind.__name__ for kind in type(value).__mro__):
        return True
    is_data, package = is_dataclass(value) or isinstance(value, SimpleNamespace), _package_of(value)
    return package not in _LIBRARIES and (is_data or package == package_of_module)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_plain(x: Tensor) -> bool:
    is_dense = x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)
    return is_dense and type(x) in (Tensor, nn.Parameter)


def _bytes(x: Tensor) -> Tensor:
    """These compare in every dtype, and NaN as equal."""
    flat = x.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
