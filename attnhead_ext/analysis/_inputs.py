"""What users give as an input, as the arguments of their model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext.compat import torch_internals

Inputs = Tensor | Sequence[Any] | Mapping[str, Any]  # the first argument, or all of them

IGNORED = -100  # the label of a token that has none, in torch and in transformers


class Arguments(NamedTuple):
    positional: tuple[Any, ...]
    named: dict[str, Any]
    labels: Any = None  # if the model itself takes none

    def given_to(self, model: nn.Module) -> Any:
        positional, named, _ = self.with_tensors(lambda x: x)  # a model may add to a dict
        return model(*positional, **named)

    def tensors(self) -> list[Tensor]:
        return [x for x in torch_internals.leaves(self[:2]) if isinstance(x, Tensor)]

    def examples(self, rows: int) -> int:
        """How many there are, given attention's batch. Each may have several of its rows, such as
        the windows of an image."""
        inputs = [x for x in self.tensors() if x.ndim]
        return rows if not inputs or any(rows in x.shape[:2] for x in inputs) else len(inputs[0])

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Arguments":
        """Changes those of `tensors()`, in their order."""
        positional, named = torch_internals.map_only(Tensor, change, self[:2])
        return Arguments(positional, named, self.labels)


def has_transformers_interface(model: nn.Module) -> bool:
    """Wrappers such as peft's pass their arguments and attributes on to a transformers model."""
    return isinstance(getattr(model, "main_input_name", None), str)


def device_of(model: nn.Module) -> torch.device | None:
    first = next(chain(model.parameters(), model.buffers()), None)
    return None if first is None else first.device


def on_device_of(model: Any, inputs: Inputs) -> Any:
    """In the form that was given, except that a transformers model gets all by name."""
    if not isinstance(inputs, Tensor | tuple | list | Mapping):
        raise TypeError(
            f"an input is a {type(inputs).__name__}, and must be a tensor, or a tuple or dict of "
            "the model's arguments"
        )
    if has_transformers_interface(model) and isinstance(inputs, Tensor):
        inputs = {model.main_input_name: inputs}
    elif has_transformers_interface(model) and isinstance(inputs, tuple | list):
        inputs = _by_name(model, inputs)
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    device = device_of(model)
    return torch_internals.map_only(Tensor, lambda x: x.to(device), inputs)


def arguments_for(model: nn.Module, inputs: Inputs) -> Arguments:
    """Labels that `forward` has no place for are kept apart: `labels`, or a tuple's last item."""
    inputs = on_device_of(model, inputs)
    if isinstance(inputs, Tensor):
        return Arguments((inputs,), {})
    if has_transformers_interface(model):
        return Arguments((), inputs)
    if isinstance(inputs, dict):
        order = [*inspect.signature(model.forward).parameters, *inputs]  # tokens tend to be first
        inputs = {name: inputs[name] for name in order if name in inputs}
        rest = {name: x for name, x in inputs.items() if name != "labels"}
        readings = [Arguments((), inputs), Arguments((), rest, inputs.get("labels"))]
        if not inputs.keys() & inspect.signature(model.forward).parameters.keys():
            readings.append(Arguments((inputs,), {}, inputs.get("labels")))  # forward takes a dict
    else:
        readings = [Arguments(tuple(inputs), {}), Arguments(tuple(inputs[:-1]), {}, *inputs[-1:])]
    errors = []
    for reading in readings:
        try:
            inspect.signature(model.forward).bind(*reading.positional, **reading.named)
        except TypeError as error:
            errors.append(error)
        else:
            return reading
    raise TypeError(f"an input does not fit {type(model).__name__}.forward: {errors[0]}")


def _by_name(model: nn.Module, inputs: Sequence[Any]) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(inputs) > len(names) or not all(x is None or isinstance(x, Tensor) for x in inputs):
        raise TypeError(
            f"an input is a {type(inputs).__name__} that does not fit {type(model).__name__}"
            ".forward, and must be a tensor or a dict of them"
        )
    return dict(zip(names, inputs, strict=False))
