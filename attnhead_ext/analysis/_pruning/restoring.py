"""Pruning a model as a stored state says, before that is loaded."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from attnhead_ext.analysis._finding import Site
from attnhead_ext.analysis._pruning.narrowing import features_of, is_projection, narrow
from attnhead_ext.analysis._pruning.records import INPUTS, OUTPUTS, PREFIX, indices_in, records_of
from attnhead_ext.analysis._pruning.removal import Remover
from attnhead_ext.nn import KEPT_HEADS


def prune_to_match(
    model: nn.Module, sites: Sequence[Site], state: Mapping[str, Tensor], prefix: str = ""
) -> None:
    """`state` has the records under their keys in a state_dict, and maybe weights."""
    if not any(KEPT_HEADS in key for key in state):
        return
    remover = Remover(model, sites)

    def key_of(path: str, name: str) -> str:
        return f"{prefix}{path}.{name}" if path else prefix + name

    features = {
        (module, side): indices_in(state, key_of(path, side), features_of(module, side))
        for path, module in model.named_modules()
        for side in (INPUTS, OUTPUTS)
        if is_projection(module) and key_of(path, side) in state
    }
    heads = {}
    for site in sites:
        is_module = isinstance(site.module, nn.MultiheadAttention)
        key = key_of(site.path, KEPT_HEADS if is_module else remover.name_of_record(site))
        if key in state and (kept := indices_in(state, key, site.layer.heads)) != site.layer.heads:
            heads[site] = kept
    if not heads:
        return _require_no_strays(model, state, prefix)
    if any(site.layer.hooks for site in heads):
        raise RuntimeError("cannot load a pruned state inside record() or ablate()")
    narrowed = {module for module, _ in features}
    before = dict(model.named_parameters())
    with remover.undone_on_error():
        for (module, side), kept in features.items():
            narrow(module, side, kept)
        for site, kept in heads.items():
            # A family that a release narrowed stays so, even once we know how to cut it.
            is_narrowed = not narrowed.isdisjoint(site.module.modules())
            remover.keep_only(site, kept, is_narrowed or remover.needs_projections(site))
        for name, own in model.named_parameters(prefix.removesuffix(".")):
            if name in state and state[name].shape != own.shape:
                raise ValueError(
                    f"{name} has shape {list(state[name].shape)}, and with the heads that the "
                    f"state lists it must have {list(own.shape)}"
                )
    _keep_identities(model, before)


def _require_no_strays(model: nn.Module, state: Mapping[str, Tensor], prefix: str) -> None:
    """A Trainer loads without `strict`, and transformers renames some keys as it saves."""
    stored = [x for key, x in state.items() if key.startswith(prefix) and PREFIX in key]
    own = {kept.indices for x in model.modules() for kept in records_of(x).values()}
    if not {tuple(x.reshape(-1).tolist()) for x in stored} <= own:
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
