"""What we keep about one attention module of a model. The back end finds it on the module."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from attnhead_ext._extras import require
from attnhead_ext.hf._transformers_internals import calls_a_backend

if TYPE_CHECKING:
    from attnhead_ext.hf._call import Call

BACKEND = "attnhead"
ATTRIBUTE = "_attnhead_layer"
HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads")  # what modules call it

# Gets the heads' outputs, [batch, queries, heads, dim], and may return others in their place.
Hook = Callable[["Layer", "Call", Tensor], Tensor | None]


def register() -> None:
    """Lets transformers' models take `attn_implementation="attnhead"`."""
    require("hf", "transformers")
    from attnhead_ext.hf import _backend

    _backend.register()


@dataclass(eq=False)
class Layer:
    index: int
    path: str
    is_cross_attention: bool
    built: int  # how many heads it had before any pruning
    heads: tuple[int, ...]  # the numbers of those that are left
    kv_of_head: list[int] | None = None  # where pruning has left groups of different sizes
    hooks: list[Hook] = field(default_factory=list)

    @property
    def is_pruned(self) -> bool:
        return len(self.heads) != self.built

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()  # a pickled model may be opened in a process that has not attached any
        vars(self).update(state)


def find_layers(model: Any) -> list[Layer]:
    """One for each module that calls transformers' attention back end. Pruned ones have theirs."""
    layers: list[Layer] = []
    for path, module in model.named_modules():
        if not calls_a_backend(module):
            continue
        owners = (module, getattr(module, "config", model.config))
        counts = (getattr(owner, name, None) for owner in owners for name in HEAD_COUNTS)
        count = next((x for x in counts if isinstance(x, int)), 0)
        crosses = getattr(module, "is_cross_attention", False) or any(
            word in path.lower() for word in ("cross", "encdec", "encoder_attn")
        )
        layer = getattr(module, ATTRIBUTE, None) or Layer(0, "", crosses, count, (*range(count),))
        layer.index, layer.path = len(layers), path
        layers.append(layer)
    return layers
