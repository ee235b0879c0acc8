"""`load`: builds a model with the heads that its weights have, for transformers to load into."""

import re
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.capture import Site, find_layers, records, register
from attnhead_ext.compat import transformers_internals
from attnhead_ext.pruning._checkpoint import Checkpoint
from attnhead_ext.pruning._folders import Folder
from attnhead_ext.pruning._restoring import keys_of_records, prune_to_match
from attnhead_ext.pruning._saving import MANIFEST, VARIANT, kept_heads

_HEADS = records.name_of_heads(0)


def load(folder: Folder, options: dict[str, Any]) -> Any:
    register()
    from safetensors import SafetensorError

    if "output_loading_info" in options:
        raise TypeError("load takes no output_loading_info: it raises if the weights do not fit")
    try:
        return _load(Checkpoint(folder, options), options)
    except SafetensorError as error:
        raise ValueError(f"the weights in {folder} are damaged: {error}") from error


def _load(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    kind = checkpoint.model_class()

    def build_pruned(model: Any, *arguments: Any, **named: Any) -> None:
        kind.__init__(model, *arguments, **named)
        _prune(model, checkpoint)

    members = {"__init__": build_pruned, "__module__": kind.__module__}
    ours = {"variant": VARIANT, "use_safetensors": True} if checkpoint.is_ours else {}
    reported = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = type(kind)(kind.__name__, (kind,), members).from_pretrained(
        checkpoint.name, **ours | options | reported
    )
    model.__class__ = kind
    _require_fit(model, checkpoint, report, options.get("ignore_mismatched_sizes", False))
    for module in model.modules():  # transformers leaves a buffer unset if the weights lack it
        for name in records.records_of(module):
            records.write_buffer(module, name)
    return model


def _prune(model: Any, checkpoint: Checkpoint) -> None:
    sites = [Site(path, model.get_submodule(path), x) for path, x in find_layers(model).items()]
    listed = None if checkpoint.manifest is None else checkpoint.manifest.kept_heads
    state = {} if listed is None else _listed_records(sites, listed)
    if checkpoint.records:
        state = _stored_records(model, sites, checkpoint.records)
    else:
        transformers_internals.expect_missing_weights(model, records.PREFIX)
    prune_to_match(model, sites, state)
    if listed not in (None, kept_heads([site.layer for site in sites])):
        raise ValueError(
            f"the weights in {checkpoint.name} do not fit {MANIFEST}: its heads differ"
        )


def _listed_records(sites: list[Site], listed: list[list[int] | None]) -> dict[str, Tensor]:
    """From the manifest, which is the only place where format 1 has them."""
    if len(listed) != len(sites):
        raise ValueError(f"{MANIFEST} lists {len(listed)} layers, but the model has {len(sites)}")
    state = {}
    for index, (site, heads) in enumerate(zip(sites, listed, strict=True)):
        if heads is None:
            continue
        if heads != [x for x in site.layer.heads if x in heads]:
            raise ValueError(f"{MANIFEST} lists heads {heads}, which layer {index} has not")
        state[f"{site.path}.{_HEADS}"] = torch.tensor(heads, device="cpu")
    return state


def _stored_records(model: Any, sites: list[Site], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the keys that the model has for them, which may not be those in its files."""
    keys = keys_of_records(model, sites)
    in_files = {
        key: key if key in stored else transformers_internals.name_in_checkpoints(model, key)
        for key in keys
    }
    return {key: stored[name] for key, name in in_files.items() if name in stored}


def _require_fit(
    model: Any, checkpoint: Checkpoint, report: dict[str, Any], may_have_new_head: bool
) -> None:
    missing, unexpected = report["missing_keys"], report["unexpected_keys"]
    mismatched = {key for key, *_ in report["mismatched_keys"]}
    if may_have_new_head:  # as a classifier with other labels has
        inner = {*model.base_model.parameters()}
        mismatched &= {key for key, x in model.named_parameters() if x in inner}
    if not (checkpoint.records or checkpoint.manifest):
        # Many checkpoints also have the weights for other tasks. One with more layers is wrong.
        own = {re.sub(r"\d+", "", key) for key in model.state_dict()}
        unexpected = [key for key in unexpected if re.sub(r"\d+", "", key) in own]
    against = MANIFEST if checkpoint.manifest else f"a {type(model).__name__} of its configuration"
    for fault, keys in (
        ("missing", missing),
        ("unexpected", unexpected),
        ("mismatched", mismatched),
    ):
        if keys:
            raise ValueError(
                f"the weights in {checkpoint.name} do not fit {against}: {min(keys)} is {fault}"
            )
