"""Putting a model on our kernels, and taking it off. Several views may share its layers."""

import gc
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from attnhead_ext import hf
from attnhead_ext.analysis import _finding
from attnhead_ext.analysis._finding import Site
from attnhead_ext.analysis._inputs import Arguments, Inputs, arguments_for
from attnhead_ext.analysis._listener import Boundary
from attnhead_ext.analysis._pruning.removal import Remover
from attnhead_ext.analysis._pruning.restoring import prune_to_match
from attnhead_ext.hooks import Layer, TokenUse


class _Example(Arguments):
    """It may be a user's private data, so copies of the model keep it, and pickles do not."""

    def __deepcopy__(self, _: object) -> "_Example":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Attachment:
    """One view: of a whole model, or of a part of one."""

    _has_run_example = False

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.sites: list[Site] = []
        self.models, self.boundary = hf.Models(model), Boundary()
        self.example: Arguments | None = None
        self.token_use: TokenUse | None = None  # if it reads the example as tokens
        self.may_run_inner_model = True  # on tokens, unless the example gave it something else
        self.is_detached = False
        self._handles: list[RemovableHandle] = []
        self._backends: list[tuple[Any, str | None]] = []  # for configurations to get back

    @property
    def layers(self) -> list[Layer]:
        return [site.layer for site in self.sites]

    @property
    def family(self) -> str:
        is_theirs = hf.is_transformers_model(self.model)
        return self.model.config.model_type if is_theirs else type(self.model).__name__

    def attach(self, example: Inputs | None = None) -> None:
        """Finds the present layers. If it raises, the model is as it was."""
        model, models = self.model, hf.Models(self.model)
        arguments = None if example is None else arguments_for(model, example)
        backends = models.backends()
        try:
            models.switch()
            discovery = None if arguments is None else _finding.run_example(model, arguments)
            new = {} if discovery is None else discovery.layers
            if (
                example is None
                and not self._has_run_example
                and not hf.is_transformers_model(model)
            ):
                new = _finding.known_modules(model)
            sites = _finding.sites_of(model, models, new)
            if not sites:
                self._refuse_without_layers(models, example is not None)
            if sites != self.sites:
                self.require_idle("attach to other layers")
        except BaseException:
            models.restore(backends)
            raise
        self.models = models
        self._remember(backends)
        if arguments is not None and discovery is not None:
            copied = arguments._replace(labels=None).with_tensors(lambda x: x.detach().clone())
            self.example, self._has_run_example = _Example(*copied), True
            self.token_use = discovery.tokens
            inner = {x for part in models.outermost for x in part.parameters()}
            self.may_run_inner_model = not inner.isdisjoint(discovery.token_tables)
        if sites != self.sites or not all(site.is_in(model) for site in sites):
            self._move_to(sites)

    def detach(self) -> None:
        self.require_idle("detach")
        others = {view for layer in self.layers for view in layer.views if view is not self}
        alone = [layer for layer in self.layers if len(layer.views) == 1]
        if any(getattr(layer, "kv_of_head", None) is not None for layer in alone):
            raise RuntimeError("pruning has left uneven groups of heads, which need our back end")
        if any(layer.awaits_backward for layer in alone):
            gc.collect()  # the graph may be garbage already
        if any(layer.awaits_backward for layer in alone):
            raise RuntimeError(
                "cannot detach between a checkpointed forward pass inside ablate() and its "
                "backward pass. Run that, or delete the outputs"
            )
        sites = self.sites
        self._move_to([])
        self.sites, self.is_detached = sites, True  # recordings still name their heads by them
        self.models.restore(self._backends)
        for view in others:  # which keep the back end, and give it back in their turn
            view._remember(view.models.backends())
            view.models.switch()

    def require_idle(self, task: str) -> None:
        if any(layer.hooks for layer in self.layers):
            raise RuntimeError(f"cannot {task} inside record() or ablate()")

    def require_same_layers(self) -> None:
        if self.is_detached:
            raise RuntimeError("the model was detached: call attach again")
        for site in self.sites:
            if not site.is_in(self.model):
                raise RuntimeError(f"the model has changed at {site.path!r}: call attach again")

    def upgrade(self) -> None:
        """From a pickle of the first release, which knew only transformers models."""
        if "_parts" in vars(self):
            parts, before = vars(self).pop("_parts"), vars(self).pop("_before")
            Attachment.__init__(self, self.model)
            self._remember([(x.config, name) for x, name in zip(parts, before, strict=True)])
            self.attach()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (example := state.get("example")) is not None:  # as 909defe stored it
            self.example, self._has_run_example = _Example(*example), True
        for site in () if state.get("is_detached") else state.get("sites", ()):
            site.layer.views.add(self)

    def _move_to(self, sites: list[Site]) -> None:
        for site in self.sites:
            if site not in sites:
                site.layer.views.discard(self)
                if not site.layer.views:
                    _finding.uninstall(site)
        _finding.install(sites)
        for site in sites:
            site.layer.views.add(self)
        for handle in self._handles:
            handle.remove()
        self.sites, self._handles, boundary = sites, [], self.boundary
        if sites:
            Remover(self.model, sites).add_missing_records()
            self._handles.append(self.model.register_load_state_dict_pre_hook(_Restorer(self)))
        for module in _finding.modules_around(self.model, sites):
            self._handles += [
                module.register_forward_pre_hook(boundary.entered, prepend=True, with_kwargs=True),
                module.register_forward_hook(boundary.left, always_call=True),
            ]

    def _remember(self, backends: list[tuple[Any, str | None]]) -> None:
        """For each configuration, the first back end seen that is not ours."""
        known = {id(config): name for config, name in self._backends if name != hf.BACKEND}
        self._backends = [(config, known.get(id(config), name)) for config, name in backends]

    def _refuse_without_layers(self, models: hf.Models, had_example: bool) -> None:
        if models.outermost and not had_example:
            models.refuse(models.outermost[0].config.model_type)
        if had_example:
            raise TypeError(
                f"model is a {self.family}, which made no call of scaled_dot_product_attention, "
                "MultiheadAttention or attnhead_ext's attention on the example"
            )
        raise TypeError(
            f"model is a {self.family}, in which no attention was found. To find calls of "
            "scaled_dot_product_attention, give an input too: attach(model, example)"
        )


@dataclass
class _Restorer:
    """A model that loads the state of a pruned one is first pruned to match."""

    view: Attachment

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        prune_to_match(model, self.view.sites, state, prefix)
