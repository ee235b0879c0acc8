"""An operator's flat list of arguments, and its schema, made from a named tuple."""

from collections.abc import Collection, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from attnhead_ext.spec import Problem, SymInt

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    SymInt: "SymInt",
    float: "float",
    bool: "bool",
    int: "int",
}
_REQUIRED = len(Problem._fields) - len(Problem._field_defaults)


class Signature(Generic[Arguments]):
    """A field called `problem` stands for all the fields of that Problem.

    Saved programs pass the arguments of their day by position. So the Problem's fields that have a
    default, which came later, go after all the others.
    """

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._problem_at = kind._fields.index("problem") if "problem" in kind._fields else None
        self.names: Sequence[str] = self._spread(kind._fields, Problem._fields)
        self._types = Problem.__annotations__ | kind.__annotations__
        self._defaults = {} if self._problem_at is None else Problem._field_defaults

    def schema(self, written: Collection[str] = ()) -> str:
        """The operator writes into the tensors of these names."""

        def declared(name: str) -> str:
            kind = _SCHEMA_TYPES[self._types[name]]
            kind = kind.replace("Tensor", f"Tensor({name}!)") if name in written else kind
            return f"{kind} {name}" + (f"={self._defaults[name]}" if name in self._defaults else "")

        return ", ".join(map(declared, self.names))

    def flatten(self, arguments: Arguments) -> tuple[Any, ...]:
        at = self._problem_at
        return self._spread(arguments, () if at is None else arguments[at])

    def unflatten(self, flat: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out last arguments that have their default."""
        if (at := self._problem_at) is None:
            return self._kind(*flat)  # type: ignore[no-any-return]
        after, later = at + _REQUIRED, len(self._kind._fields) - 1 + _REQUIRED
        problem = Problem(*flat[at:after], *flat[later:])
        return self._kind(*flat[:at], problem, *flat[after:later])  # type: ignore[no-any-return]

    def _spread(self, own: tuple[Any, ...], problem: Sequence[Any]) -> tuple[Any, ...]:
        if (at := self._problem_at) is None:
            return own
        return (*own[:at], *problem[:_REQUIRED], *own[at + 1 :], *problem[_REQUIRED:])
