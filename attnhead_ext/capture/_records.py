"""What a pruned module remembers of its heads or features. Its state_dict has that as buffers."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext import spec
from attnhead_ext.compat import stored, stored_function

PREFIX = "attnhead_kept_"
INPUTS, OUTPUTS = f"{PREFIX}inputs", f"{PREFIX}outputs"  # of a projection
_ATTRIBUTE = "_attnhead_kept"


@stored
class Kept(NamedTuple):
    indices: tuple[int, ...]
    runs: spec.Runs  # the same, among all that there were


def name_of_heads(place: int) -> str:
    """For a module's first layer, its second, and so on."""
    return f"{PREFIX}heads{f'_{place}' if place else ''}"


def records_of(module: nn.Module) -> Mapping[str, Kept]:
    return getattr(module, _ATTRIBUTE, {})


def record(module: nn.Module, name: str, indices: Sequence[int], size: int) -> None:
    if not records_of(module):
        module.register_load_state_dict_pre_hook(require_same_pruning)
    kept = Kept(tuple(indices), spec.runs_of(indices, size))
    vars(module)[_ATTRIBUTE] = {**records_of(module), name: kept}
    write_buffer(module, name)


@torch.inference_mode(False)
def write_buffer(module: nn.Module, name: str) -> None:
    device = next((x.device for x in module.parameters() if not x.is_meta), "cpu")
    indices = records_of(module)[name].indices
    module.register_buffer(name, torch.tensor(indices, dtype=torch.long, device=device))


def indices_in(state: Mapping[str, Tensor], key: str, allowed: Sequence[int]) -> tuple[int, ...]:
    """Those at this key, if they are some of the `allowed`, in order."""
    listed = state[key].reshape(-1).tolist()  # maybe as floats, if states were averaged or cast
    chosen = set(listed)
    if listed != (indices := [x for x in allowed if x in chosen]):
        raise ValueError(
            f"{key} lists {reprlib.repr(listed)}, and the model has {reprlib.repr(list(allowed))}. "
            "Load these weights into a model that is not pruned, or is pruned in the same way"
        )
    return tuple(indices)


@stored_function
def require_same_pruning(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state from the first release has no records, and is taken on trust."""
    for name, kept in records_of(module).items():
        state.setdefault(prefix + name, torch.tensor(kept.indices, dtype=torch.long))
        if indices_in(state, prefix + name, kept.indices) != kept.indices:
            raise ValueError(
                f"{prefix}{name} is from a model that was pruned further. Attach this one, and it "
                "is pruned to match as it loads"
            )
