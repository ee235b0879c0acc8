"""Taking the place of one method of one module. Its class, and other modules, are left alone."""

from collections.abc import Callable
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
