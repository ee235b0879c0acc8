"""The transformers models inside any module, and switching them to our back end and back."""

from collections.abc import Container, Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from attnhead_ext.capture._layer import ATTRIBUTE, Layer
from attnhead_ext.capture._runs import Run
from attnhead_ext.capture._transformers.layers import (
    BACKEND,
    BackendLayer,
    config_of,
    find_layers,
    has_foreign_forward,
    is_transformers_model,
    known_callers,
    register,
)
from attnhead_ext.compat import stored, torch_internals, transformers_internals


@stored
class TransformersModels:
    unproved: Sequence[nn.Module] = ()  # layers with a `forward` that is not transformers' own

    def __init__(self, root: nn.Module, intercepted: Container[nn.Module] = ()) -> None:
        named = [(path, x) for path, x in root.named_modules() if is_transformers_model(x)]
        self.parts: list[Any] = [part for _, part in named]  # those inside others too
        self.outermost: list[Any] = []
        self.layers: dict[str, BackendLayer] = {}  # by path in `root`
        self._configs: list[tuple[Any, str]] = []  # each layer's, with its family
        inside: set[nn.Module] = set()
        for prefix, model in named:
            if model in inside:
                continue
            inside.update(model.modules())
            self._add(prefix, model, intercepted)
        self.unproved = [*filter(has_foreign_forward, map(root.get_submodule, self.layers))]

    def backends(self) -> list[tuple[Any, str | None]]:
        """Each part's configuration, with the back end that it names."""
        return [
            (part.config, transformers_internals.backend_of(part.config)) for part in self.parts
        ]

    def switch(self) -> None:
        if self.parts:
            register()
        before = self.backends()
        for part in self.parts if self.layers else ():
            if (
                transformers_internals.backend_of(part.config) != BACKEND
            ):  # the whole does not reach every part's
                part.set_attn_implementation(BACKEND)
        unserved = [
            family
            for config, family in self._configs
            if transformers_internals.backend_of(config) != BACKEND
        ]
        if unserved:
            self.restore(before)
            self.refuse(unserved[0])

    def are_on_our_back_end(self) -> bool:
        return all(
            transformers_internals.backend_of(config) == BACKEND for config, _ in self._configs
        )

    def keep_all_tokens(self, module: Any, options: dict[str, Any]) -> None:
        """As a module starts. Told that only the last logits count, Gemma 4's last layers would
        skip the other tokens. The model around it takes the last ones in any case."""
        if (
            type(options.get("logits_to_keep")) is int
            and module in self.parts
            and not module.can_generate()
        ):
            options["logits_to_keep"] = 0

    def require_attended(self, module: nn.Module, run: Run, layers: list[Layer]) -> None:
        """As a module ends. A checkpoint's recomputation counts no calls."""
        if not self.unproved or is_dynamo_compiling() or module not in self.unproved:
            return
        layer = getattr(module, ATTRIBUTE)
        if (
            layer.heads
            and not run.calls[layers.index(layer)]
            and torch_internals.backward_pass() < 0
        ):
            raise NotImplementedError(
                f"{type(module).__name__} ran without calling transformers' attention back end, so "
                "its heads were missed. Call attach(model, example) to find how it attends"
            )

    def require_none_missed(self) -> None:
        """As a run ends."""
        if not self.are_on_our_back_end():
            raise RuntimeError("the model left our back end as it ran, so its heads were missed")
        if is_dynamo_compiling():
            return
        strays = {x for x in list(known_callers) if ATTRIBUTE not in vars(x)}
        for model in self.outermost if strays else ():
            for path in (path for path, x in model.named_modules() if x in strays):
                raise RuntimeError(
                    f"{path} attends too, so its heads were missed. Call attach again, which now "
                    "finds it, and numbers the layers anew"
                )

    def are_checkpointing(self) -> bool:
        modules = (x for model in self.outermost for x in model.modules())
        return any(x.training and getattr(x, "gradient_checkpointing", False) for x in modules)

    @staticmethod
    def restore(backends: list[tuple[Any, str | None]]) -> None:
        for config, backend in backends:
            transformers_internals.set_backend(config, backend)

    @staticmethod
    def refuse(family: str) -> None:
        raise NotImplementedError(
            f"the {family} family does not let transformers' attention back ends serve it"
        )

    def _add(self, prefix: str, model: Any, intercepted: Container[nn.Module]) -> None:
        self.outermost.append(model)
        for path, layer in find_layers(model, intercepted).items():
            self.layers[f"{prefix}.{path}" if prefix else path] = layer
            config = config_of(model.get_submodule(path), model)
            self._configs.append((config, model.config.model_type))
