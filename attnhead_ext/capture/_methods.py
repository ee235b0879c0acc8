"""Taking the place of one method of one module. Its class, and other modules, are left alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import nn


class ReplacedMethod:
    name: str
    _before: Callable[..., Any] | None  # another library may have replaced it first

    def __init__(self, module: nn.Module) -> None:
        self.module, self._before = module, vars(module).get(self.name)
        vars(module)[self.name] = self

    @classmethod
    def put_on(cls, module: nn.Module) -> None:
        own = vars(module).get(cls.name)
        if hasattr(type(module), cls.name) and not (isinstance(own, cls) and own.module is module):
            cls(module)

    @classmethod
    def take_off(cls, module: nn.Module) -> None:
        """It stays if another library has wrapped it since, and still calls it."""
        own = vars(module).get(cls.name)
        if isinstance(own, cls):
            del vars(module)[cls.name]
            vars(module).update({} if own._before is None else {cls.name: own._before})

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._before or MethodType(getattr(type(self.module), self.name), self.module)


class StatingMethod(ReplacedMethod):
    """Only notes what a method was asked. Copies of the module leave it out, or a shallow one would
    call the original's method. Whoever put it on does so again for a deep copy or a pickle."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.__doc__ = self.__wrapped__.__doc__
        _StateWithoutMethods.put_on(module)

    @classmethod
    def take_off(cls, module: nn.Module) -> None:
        super().take_off(module)
        if not any(isinstance(x, StatingMethod) for x in vars(module).values()):
            _StateWithoutMethods.take_off(module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class _StateWithoutMethods(ReplacedMethod):
    name = "__getstate__"

    def __call__(self) -> dict[str, Any]:
        state = dict(self.__wrapped__())
        for name, x in list(state.items()):
            if isinstance(x, StatingMethod | _StateWithoutMethods):
                del state[name]
                state.update({} if x._before is None else {name: x._before})
        return state


@contextmanager
def in_place_of_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `wrapper` takes the place of the module's `forward`, and gets that first."""
    own, forward, thread = vars(module).get("forward"), module.forward, threading.get_ident()

    @wraps(forward)
    def chosen(*given: Any, **options: Any) -> Any:
        call = partial(wrapper, forward) if threading.get_ident() == thread else forward
        return call(*given, **options)

    vars(module)["forward"] = chosen
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({} if own is None else {"forward": own})
