"""A model on our back end: its layers, the names of its heads, and running it with hooks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import hf
from attnhead_ext.hf import ATTRIBUTE, BACKEND, Block, Hook, family_of, find_layers

Names = str | Iterable[str]
Inputs = Tensor | Mapping[str, Any]  # the model's first argument, or all of them by name


class Attached:
    def __init__(self, model: Any) -> None:
        hf.register()
        from transformers import PreTrainedModel

        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"model is a {type(model).__name__}, and must be a transformers model")
        self.model: Any = model
        self.family: str = model.config.model_type
        self.layers = find_layers(model)
        self._parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
        self._before = [hf.backend_of(part.config) for part in self._parts]
        if self.layers:
            self.switch()
        if not self.layers or not self._is_on_our_back_end():
            self._restore_back_ends()
            raise NotImplementedError(
                f"the {self.family} family does not let transformers' attention back ends serve it"
            )
        for layer in self.layers:
            setattr(model.get_submodule(layer.path), ATTRIBUTE, layer)

    def switch(self) -> None:
        for part in self._parts:  # some have a configuration that the whole does not reach
            if hf.backend_of(part.config) != BACKEND:
                part.set_attn_implementation(BACKEND)

    def detach(self) -> None:
        self.require_idle("detach")
        if any(layer.kv_of_head is not None for layer in self.layers):
            raise RuntimeError("pruning has left uneven groups of heads, which need our back end")
        self._restore_back_ends()
        for layer in self.layers:
            if not layer.is_pruned:
                delattr(self.model.get_submodule(layer.path), ATTRIBUTE)

    def require_idle(self, task: str) -> None:
        if any(layer.hooks for layer in self.layers):
            raise RuntimeError(f"cannot {task} inside record() or ablate()")

    def blocks(self, task: str) -> list[Block]:
        family = family_of(self.model, self.layers, task)
        return [Block(self.model, family, layer) for layer in self.layers]

    def names(self) -> list[str]:
        return [f"{layer.index}.{head}" for layer in self.layers for head in layer.heads]

    def locate(self, name: str) -> tuple[int, int]:
        """Its layer, and its place among the heads that the layer has left."""
        index, head = parse_name(name)
        if index >= len(self.layers):
            raise ValueError(f"there is no head {name}: layers go from 0 to {len(self.layers) - 1}")
        layer = self.layers[index]
        if head >= layer.built:
            raise ValueError(f"there is no head {name}: heads go from 0 to {layer.built - 1}")
        if head not in layer.heads:
            raise ValueError(f"there is no head {name}: it was pruned")
        return index, layer.heads.index(head)

    def by_layer(self, names: Names) -> dict[int, list[int]]:
        """The places of these heads, each once."""
        chosen: dict[int, list[int]] = {}
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        for index, place in sorted({self.locate(name) for name in listed}):
            chosen.setdefault(index, []).append(place)
        return chosen

    def grid(self, per_layer: Mapping[int, Tensor]) -> Tensor:
        """[layers, heads] from a number for each head that is left. All others are NaN."""
        grid = torch.full((len(self.layers), max(layer.built for layer in self.layers)), torch.nan)
        for index, values in per_layer.items():
            grid[index, list(self.layers[index].heads)] = values.detach().to(grid)
        return grid

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        if not self._is_on_our_back_end():
            raise RuntimeError("the model has left our back end: call attach again")
        for layer in self.layers:
            layer.hooks.append(hook)
        try:
            yield
        finally:
            for layer in self.layers:
                layer.hooks.remove(hook)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        """By name, and on the model's device."""
        if isinstance(inputs, Tensor):
            inputs = {self.model.main_input_name: inputs}
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"an input is a {type(inputs).__name__}, and must be a tensor or a dict of them"
            )
        device = self.model.device
        return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()}

    def observe(self, inputs: Inputs, hook: Hook) -> None:
        """One forward pass for the hook's sake, without dropout, gradients or logits."""
        arguments = self.arguments(inputs)
        arguments.pop("labels", None)
        with torch.no_grad(), self.evaluating(), self.hooked(hook):
            self.model.base_model(**arguments)

    def _is_on_our_back_end(self) -> bool:
        modules = (self.model.get_submodule(layer.path) for layer in self.layers)
        configs = (getattr(module, "config", self.model.config) for module in modules)
        return all(hf.backend_of(config) == BACKEND for config in configs)

    def _restore_back_ends(self) -> None:
        for part, implementation in zip(self._parts, self._before, strict=True):
            hf.set_backend(part.config, implementation)


def parse_name(name: str) -> tuple[int, int]:
    if not isinstance(name, str):
        raise TypeError(f'a head\'s name is {name!r}, and must be a string such as "5.10"')
    match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", name)
    if match is None:
        raise ValueError(f'{name!r} is no head\'s name, which is "layer.head", such as "5.10"')
    return int(match[1]), int(match[2])
