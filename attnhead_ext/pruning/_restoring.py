"""Pruning a model as a stored state says, before that is loaded."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture import Attachment, BackendLayer, Site, StatingMethod, records
from attnhead_ext.compat import stored, torch_internals, transformers_internals
from attnhead_ext.nn import KEPT_HEADS
from attnhead_ext.probing import is_projection
from attnhead_ext.pruning._narrowing import features_of
from attnhead_ext.pruning._plan import PrunePlan, Pruner


def follow_loading(attached: Attachment) -> None:
    """From now on, a model that loads the state of a pruned one is first pruned to match."""
    for _, module, layer in attached.sites:  # a pickle of format 1 has no records
        if isinstance(layer, BackendLayer) and layer.is_pruned and not records.records_of(module):
            records.record(module, records.name_of_heads(0), layer.heads, layer.built)
    attached.handles.append(attached.model.register_load_state_dict_pre_hook(Restorer(attached)))


class StatingLoad(StatingMethod):
    """torch does not tell a hook whether the load is strict."""

    name, is_strict = "load_state_dict", True

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(self.__wrapped__).bind(*arguments, **options)
        given.apply_defaults()
        self.is_strict = given.arguments.get("strict", options.get("strict", True))
        try:
            return self.__wrapped__(*arguments, **options)
        finally:
            self.is_strict = True


@stored
@dataclass
class Restorer:
    view: Attachment

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if model in self.view.models.parts:
            _undo_renaming(model, self.view.sites, state, prefix)
        is_strict = getattr(vars(model).get(StatingLoad.name), "is_strict", True)
        prune_to_match(model, self.view.sites, state, prefix, is_strict)


def keys_of_records(model: nn.Module, sites: Sequence[Site]) -> list[str]:
    """All that a pruning of this transformers model could have in its state_dict."""
    projections = [path for path, module in model.named_modules() if is_projection(module)]
    keys = [f"{path}.{side}" for path in projections for side in (records.INPUTS, records.OUTPUTS)]
    return keys + [f"{site.path}.{records.name_of_heads(0)}" for site in sites]


def _undo_renaming(
    model: nn.Module, sites: Sequence[Site], state: dict[str, Any], prefix: str
) -> None:
    """transformers renames some keys as it saves, and a Trainer loads them as they are."""
    given = {key for key in state if key.startswith(prefix) and records.PREFIX in key}
    if not given or given <= {prefix + key for key in keys_of_records(model, sites)}:
        return
    for key in (*model.state_dict(), *keys_of_records(model, sites)):
        saved_as = prefix + transformers_internals.name_in_checkpoints(model, key)
        if saved_as in state:
            state[prefix + key] = state.pop(saved_as)


def prune_to_match(
    model: nn.Module,
    sites: Sequence[Site],
    state: Mapping[str, Tensor],
    prefix: str = "",
    is_strict: bool = False,
) -> None:
    """`state` has the records under their keys in a state_dict, and maybe weights."""
    if not any(KEPT_HEADS in key for key in state):
        return
    pruner = Pruner(model, sites)
    plan = _stored_plan(model, sites, pruner, state, prefix)
    if not plan.heads:
        return _require_no_strays(model, state, prefix)
    if is_strict:
        _require_same_keys(model, state, prefix)
    before = dict(model.named_parameters())
    with pruner.applying(plan):
        for name, own in model.state_dict(prefix=prefix).items():
            if isinstance(own, Tensor) and name in state and state[name].shape != own.shape:
                raise ValueError(
                    f"{name} has shape {list(state[name].shape)}, and with the heads that the "
                    f"state lists it must have {list(own.shape)}"
                )
    _keep_identities(model, before)


def _stored_plan(
    model: nn.Module,
    sites: Sequence[Site],
    pruner: Pruner,
    state: Mapping[str, Tensor],
    prefix: str,
) -> PrunePlan:
    def key_of(path: str, name: str) -> str:
        return f"{prefix}{path}.{name}" if path else prefix + name

    features = {
        (path, side): records.indices_in(state, key_of(path, side), features_of(module, side))
        for path, module in model.named_modules()
        for side in (records.INPUTS, records.OUTPUTS)
        if is_projection(module) and key_of(path, side) in state
    }
    heads = {}
    for index, site in enumerate(sites):
        is_module = isinstance(site.module, nn.MultiheadAttention)
        key = key_of(site.path, KEPT_HEADS if is_module else pruner.name_of_record(site))
        if key in state:
            heads[index] = records.indices_in(state, key, site.layer.heads)
    return PrunePlan({at: x for at, x in heads.items() if x != sites[at].layer.heads}, features)


def _require_same_keys(model: nn.Module, state: Mapping[str, Tensor], prefix: str) -> None:
    """torch would raise only once the model is pruned and half loaded."""
    own, given = model.state_dict(prefix=prefix).keys(), {x for x in state if x.startswith(prefix)}
    made_by_loading = (KEPT_HEADS, records.PREFIX, "gates")
    may_be_adapted = tuple(
        prefix + (path and f"{path}.")
        for path, module in model.named_modules()
        if torch_internals.adapts_loaded_state(module)
    )
    for fault, keys in (("Missing", own - given), ("Unexpected", given - own)):
        keys = {x for x in keys if not x.rpartition(".")[2].startswith(made_by_loading)}
        if odd := sorted(x for x in keys if not x.startswith(may_be_adapted)):
            raise RuntimeError(
                f"{fault} key(s) in the state_dict of a pruned model: {', '.join(odd[:5])}. "
                "Nothing was changed. To load a part, call the attached model's own "
                "load_state_dict with strict=False"
            )


def _require_no_strays(model: nn.Module, state: Mapping[str, Tensor], prefix: str) -> None:
    """A load that is not strict would leave the model whole, without a word."""
    listed = [x for key, x in state.items() if key.startswith(prefix) and records.PREFIX in key]
    own = {kept.indices for x in model.modules() for kept in records.records_of(x).values()}
    if not {tuple(x.reshape(-1).tolist()) for x in listed} <= own:
        raise ValueError(
            "the state is of a pruned model, but its keys are not this model's. Open a folder of "
            "transformers with attnhead_ext.load, and resume from that model"
        )


def _keep_identities(model: nn.Module, before: Mapping[str, nn.Parameter]) -> None:
    """An optimizer is usually made before a state is loaded, and must still hold the parameters."""
    for name, new in list(model.named_parameters()):
        if new is before[name]:
            continue
        try:
            torch.utils.swap_tensors(before[name], new)
        except RuntimeError:  # a graph or a view still holds the old one
            warnings.warn(
                "loading replaced some parameters, so make any optimizer again", stacklevel=1
            )
        else:
            path, _, own = name.rpartition(".")
            setattr(model.get_submodule(path), own, before[name])
