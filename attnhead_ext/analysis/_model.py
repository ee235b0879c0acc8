"""An attached model: the names of its heads, and running it with hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import hf
from attnhead_ext.analysis._attachment import Attachment
from attnhead_ext.analysis._finding import evaluating
from attnhead_ext.analysis._inputs import Arguments, has_transformers_interface
from attnhead_ext.analysis._listener import Listener, hidden
from attnhead_ext.analysis._names import Names, parse_name
from attnhead_ext.analysis._runs import Caller, Hook, Run, Staged
from attnhead_ext.analysis._tables import Grid, grid_of
from attnhead_ext.hooks import sites


class Attached(Attachment):
    def names(self) -> list[str]:
        return [f"{index}.{head}" for index, x in enumerate(self.layers) for head in x.heads]

    def locate(self, name: str) -> tuple[int, int]:
        """Its layer, and its place among the heads that the layer has left."""
        index, head = parse_name(name)
        if index >= len(self.sites):
            raise ValueError(f"there is no head {name}: layers go from 0 to {len(self.sites) - 1}")
        layer = self.sites[index].layer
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

    def grid(self, per_layer: Mapping[int, Tensor]) -> Grid:
        """From a number for each head that these layers have left."""
        return grid_of(self.layers, per_layer)

    def transformers_layers(self, task: str) -> dict[str, hf.Layer]:
        """By path, for the tasks that must know the model's weights."""
        if not hf.is_transformers_model(self.model):
            raise NotImplementedError(
                f"{task} needs a transformers model, and this is a {self.family}. If it has one "
                "inside, attach to that"
            )
        self.require_same_layers()
        if len(self.models.layers) != len(self.sites):
            raise NotImplementedError(
                f"{task} does not know the layers that an example found in this {self.family} model"
            )
        return self.models.layers

    def blocks(self, task: str) -> list[hf.Block]:
        return [hf.Block(self.model, *x, task) for x in self.transformers_layers(task).items()]

    def blocks_of_one_stream(self, task: str) -> list[hf.Block]:
        """For the tasks that follow the residual stream to the logits."""
        blocks = self.blocks(task)
        if not self.block_modules():
            raise NotImplementedError(
                f"{task} needs one residual stream from the embeddings to the logits, which the "
                f"{self.family} family has not"
            )
        return blocks

    def block_modules(self) -> list[torch.nn.Module]:
        """Each layer's, or none unless the model is of a family that we know."""
        layers = self.models.layers
        if not hf.is_transformers_model(self.model) or len(layers) != len(self.sites):
            return []
        return hf.block_modules(self.model, layers)

    def is_being_edited(self) -> bool:
        return any(stage < sites.LAST_STAGE for x in self.layers for stage, _ in x.hooks)

    def require_our_back_end(self) -> None:
        self.require_same_layers()
        if not self.models.are_on_our_back_end():
            raise RuntimeError("the model has left our back end: call attach again")

    def hooked(
        self,
        hook: Hook,
        hears: Callable[[Caller], bool] = lambda _: True,
        after_run: Callable[[Run], None] | None = None,
        stage: int = sites.LAST_STAGE,
    ) -> AbstractContextManager[None]:
        self.require_our_back_end()
        return Listener(hook, self.model, self.layers, self.models, hears, after_run).listening(
            self.boundary, stage
        )

    @contextmanager
    def hidden_runs(self, *hooks: Hook | Staged) -> Iterator[None]:
        """For our own runs: in eval mode, and unseen by recordings. Ablations still apply."""
        with evaluating(self.model), hidden() as caller, ExitStack() as stack:
            for x in hooks:
                hook, stage = x if isinstance(x, Staged) else (x, sites.LAST_STAGE)
                stack.enter_context(self.hooked(hook, lambda own: own == caller, stage=stage))
            yield

    def observe(
        self, arguments: Arguments, hook: Hook, model: torch.nn.Module | None = None
    ) -> None:
        """One forward pass for the hook's sake, by the model or by a part of it."""
        model = self.model if model is None else model
        if has_transformers_interface(model):
            model, arguments = self._without_logits(model, arguments)
        with torch.no_grad(), self.hidden_runs(hook):
            arguments.given_to(model)

    def _without_logits(self, model: Any, arguments: Arguments) -> tuple[Any, Arguments]:
        if model.config.is_encoder_decoder and arguments.named.get("labels") is not None:
            return model, arguments  # it makes its decoder's input of them
        named = {name: x for name, x in arguments.named.items() if name != "labels"}
        if hf.is_transformers_model(model):
            outside = set(model.modules()) - set(model.base_model.modules())
            model = model if any(x.module in outside for x in self.sites) else model.base_model
        return model, arguments._replace(named=named)
