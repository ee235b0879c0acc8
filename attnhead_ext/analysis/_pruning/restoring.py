"""Pruning a model as a stored state says, before that is loaded."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from attnhead_ext.analysis._finding import Site
from attnhead_ext.analysis._pruning.narrowing import features_of, is_projection, narrow
from attnhead_ext.analysis._pruning.records import INPUTS, OUTPUTS, indices_in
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
        return
    if any(site.layer.hooks for site in heads):
        raise RuntimeError("cannot load a pruned state inside record() or ablate()")
    narrowed = {module for module, _ in features}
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
