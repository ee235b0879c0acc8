"""What users give as an input, as the arguments of their model, and what the model gives back."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext.compat import torch_internals, transformers_internals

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


class Example(Arguments):
    """It may be a user's private data, so copies of the model keep it, and pickles do not."""

    def __deepcopy__(self, _: object) -> "Example":
        return self

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(None), ()


class Labelled(NamedTuple):
    """For the default loss."""

    arguments: Arguments
    labels: Any
    are_of_next_token: bool  # they are the tokens themselves, and not moved on by one yet
    real: Tensor | None = None  # the mask of those


def device_of(model: nn.Module) -> torch.device | None:
    """None if accelerate has offloaded the first weights. Its hooks then move the inputs."""
    first = next(chain(model.parameters(), model.buffers()), None)
    is_offloaded = (
        first is not None and first.is_meta and transformers_internals.is_offloaded(model)
    )
    return None if first is None or is_offloaded else first.device


class Interface:
    """How to call a model that has no conventions but its `forward`."""

    is_encoder_decoder = False  # one that we can give a text on each side

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    def on_device(self, inputs: Inputs) -> Any:
        """In the form that a loss or a metric gets them."""
        if not isinstance(inputs, Tensor | tuple | list | Mapping):
            raise TypeError(
                f"an input is a {type(inputs).__name__}, and must be a tensor, or a tuple or dict "
                "of the model's arguments"
            )
        inputs, device = dict(inputs) if isinstance(inputs, Mapping) else inputs, self.device
        return torch_internals.map_only(Tensor, lambda x: x.to(device), inputs)

    @property
    def device(self) -> torch.device | None:
        return device_of(self.model)

    def arguments(self, inputs: Inputs) -> Arguments:
        """Labels that `forward` has no place for are kept apart: `labels`, or a tuple's last."""
        given, signature = self.on_device(inputs), inspect.signature(self.model.forward)
        if isinstance(given, Tensor):
            return Arguments((given,), {})
        if isinstance(given, dict):
            order = [*signature.parameters, *given]  # tokens tend to be first
            given = {name: given[name] for name in order if name in given}
            rest = {name: x for name, x in given.items() if name != "labels"}
            readings = [Arguments((), given), Arguments((), rest, given.get("labels"))]
            if not given.keys() & signature.parameters.keys():
                readings.append(Arguments((given,), {}, given.get("labels")))  # it takes a dict
        else:
            readings = [Arguments(tuple(given), {}), Arguments(tuple(given[:-1]), {}, *given[-1:])]
        errors = []
        for reading in readings:
            try:
                signature.bind(*reading.positional, **reading.named)
            except TypeError as error:
                errors.append(error)
            else:
                return reading
        raise TypeError(f"an input does not fit {type(self.model).__name__}.forward: {errors[0]}")

    def repeatable(self, inputs: Inputs) -> Arguments:
        """Arguments that every run leaves as they were."""
        return self.arguments(inputs).with_tensors(lambda x: x.clone() if x.is_inference() else x)

    def packable(self, inputs: Inputs) -> Arguments:
        """Arguments with which the model keeps any packed examples apart."""
        return self.arguments(inputs)

    def for_attention_alone(
        self, arguments: Arguments, needed: Collection[nn.Module]
    ) -> tuple[nn.Module, Arguments]:
        """What to call if only these modules must run, and the outputs are of no use."""
        return self.model, arguments

    def for_last_logits(self, arguments: Arguments) -> Arguments | None:
        """If we know how to read the model's prediction: those that cost least for it."""
        return None

    def labelled(self, arguments: Arguments, is_causal: bool) -> Labelled:
        labels, tensors = arguments.named.get("labels", arguments.labels), arguments.tensors()
        labels = tensors[0] if labels is None and is_causal and len(tensors) == 1 else labels
        shifts = is_causal and any(_are_the_tokens(labels, x) for x in tensors[:1])
        return Labelled(arguments, labels, shifts)

    def logits(self, outputs: Any) -> Any:
        if type(outputs) in (tuple, list):
            outputs = outputs[0]
        outputs = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        return getattr(outputs, "logits", outputs)

    def has_pictures_in_text(self, arguments: Arguments) -> bool:
        return False

    def made_up_example(self) -> Arguments | None:
        return None

    def freezable_parameters(self) -> list[nn.Parameter]:
        """With those frozen, autograd keeps less. A reentrant checkpoint would then cut the graph,
        so they are only those of a model that is known to have none in eval mode."""
        return []


def _are_the_tokens(labels: Any, tokens: Tensor) -> bool:
    fit = isinstance(labels, Tensor) and labels.shape == tokens.shape and labels.ndim == 2
    return fit and bool(((labels == tokens) | (labels == IGNORED)).all())
