"""The transformers models inside any module, and switching them to our back end and back."""

import re
import sys
from typing import Any

from torch import nn

from attnhead_ext.hf._layer import BACKEND, Layer, config_of, find_layers, register
from attnhead_ext.hf._transformers_internals import backend_of, set_backend


def is_transformers_model(module: object) -> bool:
    """There can be none before transformers is imported."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def could_be_on_hub(name: str) -> bool:
    """Whether it has the form of a name there, as a short relative path has too."""
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


class Models:
    def __init__(self, root: nn.Module) -> None:
        named = [(path, x) for path, x in root.named_modules() if is_transformers_model(x)]
        self.parts: list[Any] = [part for _, part in named]  # those inside others too
        self.outermost: list[Any] = []
        self.layers: dict[str, Layer] = {}  # by path in `root`
        self._configs: list[tuple[Any, str]] = []  # each layer's, with its family
        inside: set[nn.Module] = set()
        for prefix, model in named:
            if model in inside:
                continue
            inside.update(model.modules())
            self._add(prefix, model)

    def backends(self) -> list[tuple[Any, str | None]]:
        """Each part's configuration, with the back end that it names."""
        return [(part.config, backend_of(part.config)) for part in self.parts]

    def switch(self) -> None:
        if self.parts:
            register()
        before = self.backends()
        for part in self.parts if self.layers else ():
            if backend_of(part.config) != BACKEND:  # the whole does not reach every part's
                part.set_attn_implementation(BACKEND)
        unserved = [family for config, family in self._configs if backend_of(config) != BACKEND]
        if unserved:
            self.restore(before)
            self.refuse(unserved[0])

    def are_on_our_back_end(self) -> bool:
        return all(backend_of(config) == BACKEND for config, _ in self._configs)

    def are_checkpointing(self) -> bool:
        modules = (x for model in self.outermost for x in model.modules())
        return any(x.training and getattr(x, "gradient_checkpointing", False) for x in modules)

    @staticmethod
    def restore(backends: list[tuple[Any, str | None]]) -> None:
        for config, backend in backends:
            set_backend(config, backend)

    @staticmethod
    def refuse(family: str) -> None:
        raise NotImplementedError(
            f"the {family} family does not let transformers' attention back ends serve it"
        )

    def _add(self, prefix: str, model: Any) -> None:
        self.outermost.append(model)
        for path, layer in find_layers(model).items():
            self.layers[f"{prefix}.{path}" if prefix else path] = layer
            config = config_of(model.get_submodule(path), model)
            self._configs.append((config, model.config.model_type))
