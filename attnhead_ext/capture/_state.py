"""Keeping our own runs of a model from leaving a trace in it, such as in a cache or a counter."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from attnhead_ext.compat import torch_internals, transformers_internals

# Hooks stay as a run leaves them, and so must the flag which says that they are there.
_LEFT_ALONE = frozenset([*vars(nn.Module()), transformers_internals.HAS_OUTPUT_HOOKS])
_LIBRARIES = ("torch", "transformers", "accelerate", "attnhead_ext")
_preserving: set[tuple[int, int]] = set()  # a thread and a model each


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
    """Afterwards its attributes and buffers are as they were. Only the outermost block counts."""
    if (key := (threading.get_ident(), id(model))) in _preserving:
        yield
        return
    saved = [_SavedModule(x) for x in model.modules() if not isinstance(x, LazyModuleMixin)]
    _preserving.add(key)
    try:
        yield
    finally:
        _preserving.remove(key)
        for module in saved:
            module.restore()


class _SavedModule:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._parts = module, _count_parts(module)
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._package = _package_of(module)
        self._add(torch_internals.buffers_of(module))
        # torch's own modules, its wrappers for many GPUs among them, set themselves up as they run.
        self._attributes = None if self._package == "torch" else self._own_attributes()
        for value in (self._attributes or {}).values():
            self._add(value)

    def restore(self) -> None:
        if _count_parts(self._module) != self._parts:  # it has built itself in its first run
            return
        if self._attributes is not None:
            for name in self._own_attributes().keys() - self._attributes.keys():
                del vars(self._module)[name]
            vars(self._module).update(self._attributes)
        for container, items in self._containers.values():
            if [*map(id, _items(container))] != [*map(id, items)]:
                _refill(container, items)
        with torch.inference_mode():  # in which tensors of either mode can be written
            for tensor, before in self._tensors.values():
                if tensor.shape != before.shape:
                    tensor.data = before.to(tensor.device)
                elif not torch.equal(tensor.cpu(), before):
                    tensor.copy_(before)

    def _own_attributes(self) -> dict[str, Any]:
        """Without methods that were replaced, as other threads may do for a while."""
        own = vars(self._module).items()
        return {name: x for name, x in own if name not in _LEFT_ALONE and not callable(x)}

    def _add(self, value: Any) -> None:
        if value is None or id(value) in self._containers or id(value) in self._tensors:
            return
        if type(value) is Tensor:
            if value.layout == torch.strided and not (value.is_meta or value.is_nested):
                self._tensors[id(value)] = value, value.detach().to("cpu", copy=True)
        elif isinstance(value, dict | list | set | deque):
            self._containers[id(value)] = value, _items(value)
            self._add_all(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, tuple):
            self._add_all(value)
        elif self._is_state(value):
            self._add(vars(value))

    def _add_all(self, values: Iterable[Any]) -> None:
        for value in list(values):
            self._add(value)

    def _is_state(self, value: Any) -> bool:
        """Other objects, such as a logger or a queue, may be in use elsewhere meanwhile."""
        if callable(value) or isinstance(value, Tensor) or not hasattr(value, "__dict__"):
            return False
        if any("Cache" in kind.__name__ for kind in type(value).__mro__):
            return True
        is_plain = is_dataclass(value) or isinstance(value, SimpleNamespace)
        package = _package_of(value)
        return package not in _LIBRARIES and (is_plain or package == self._package)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _count_parts(module: nn.Module) -> int:
    return len([*module.children(), *module.parameters(recurse=False)])


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
