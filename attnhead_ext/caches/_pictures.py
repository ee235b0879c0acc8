"""The pictures in a context: which tokens stand for them, and how a cache knows them again."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_PLACEHOLDERS = [f"{x}_token_{y}" for x in ("image", "video", "audio") for y in ("id", "index")]


def are_placeholders(config: Any, ids: Tensor) -> Tensor:
    known = (getattr(config, name, None) for name in _PLACEHOLDERS)
    return torch.isin(ids, ids.new_tensor([x for x in known if isinstance(x, int)]))


def fingerprints(arguments: Mapping[str, Any]) -> dict[str, str]:
    """A cache keeps these, and not the pictures."""
    return {name: _digest(x) for name, x in arguments.items() if isinstance(x, Tensor)}


def _digest(x: Tensor) -> str:
    return hashlib.sha256(x.detach().float().cpu().contiguous().numpy().tobytes()).hexdigest()


def without_known(
    known: Mapping[str, str], options: dict[str, Any], has_new: bool
) -> dict[str, Any]:
    """`generate` may be given the context's pictures again, and the model must then not get them.

    `has_new` says whether placeholders follow the context.
    """
    given = fingerprints({name: options.get(name) for name in known})
    if has_new or not given:
        return options
    if others := [name for name, digest in given.items() if digest != known[name]]:
        raise ValueError(f"generate was given other {others[0]} than the cache was made of")
    return {name: x for name, x in options.items() if name not in given}
