"""How a cache knows the pictures of its context again."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor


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
