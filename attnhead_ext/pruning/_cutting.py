"""Cutting heads out of a family whose code takes any number of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from attnhead_ext import spec
from attnhead_ext.capture import ATTRIBUTE, BACKEND, HEAD_COUNTS
from attnhead_ext.compat import stored, stored_function, transformers_internals
from attnhead_ext.nn import keep_heads
from attnhead_ext.pruning._families import ModelBlock


class Slices(NamedTuple):
    """A parameter, or None, whose `dim` is [parts, heads or KV heads, size]."""

    module: nn.Module
    name: str
    dim: int
    size: int
    parts: int
    of_kv_heads: bool


def slices_of(block: ModelBlock) -> Iterator[Slices]:
    family, size = block.family, block.d_head
    for place, path in enumerate(family.qkv):
        projection, parts = block.module.get_submodule(path), 3 // len(family.qkv)
        yield Slices(projection, "weight", int(family.is_transposed), size, parts, place > 0)
        yield Slices(projection, "bias", 0, size, parts, place > 0)
    out = block.module.get_submodule(family.out)
    yield Slices(out, "weight", int(not family.is_transposed), size, 1, False)
    yield Slices(block.attention, "sinks", 0, 1, 1, False)


def cut(block: ModelBlock, heads: Sequence[int]) -> None:
    """Leaves only these heads. A KV head goes when the last head of its group does."""
    layer, family, attention = block.layer, block.family, block.attention
    kv_before, _ = spec.kv_heads_left(layer.heads, block.group)
    kv_heads, layer.kv_of_head = spec.kv_heads_left(heads, block.group)
    places, kv_places = [*map(layer.heads.index, heads)], [*map(kv_before.index, kv_heads)]
    for module, name, dim, size, parts, of_kv_heads in slices_of(block):
        keep_heads(module, name, dim, kv_places if of_kv_heads else places, size, parts)
    for path in (*family.qkv, family.out):
        projection: Any = block.module.get_submodule(path)
        outputs, inputs = projection.weight.shape[:: -1 if family.is_transposed else 1]
        if family.is_transposed:
            projection.nf, projection.nx = outputs, inputs
        else:
            projection.out_features, projection.in_features = outputs, inputs
        if not heads:
            width = outputs if path == family.out else 3 // len(family.qkv) * block.d_head
            block.module.set_submodule(path, EmptyProjection(projection, width))

    sizes = dict.fromkeys(HEAD_COUNTS, len(heads)) | {
        "num_key_value_groups": len(heads) // len(kv_heads) if heads else 1,
        "split_size": max(len(heads), 1) * block.d_head,
    }
    for name, size in sizes.items():
        if hasattr(attention, name):
            setattr(attention, name, size)
    if not layer.is_pruned and block.group > 1:
        attention.register_forward_pre_hook(require_our_back_end)


@stored
class EmptyProjection(nn.Module):
    """In a layer with no heads. Models and caches cannot do with none, so they get one of zeros."""

    def __init__(self, projection: Any, width: int) -> None:
        super().__init__()
        self.weight, self.bias, self.width = projection.weight, projection.bias, width
        self.train(projection.training)

    def forward(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(*x.shape[:-1], self.width)
        return zeros if self.bias is None or not len(self.bias) else zeros + self.bias.to(x.dtype)


@stored_function
def require_our_back_end(attention: Any, _: object) -> None:
    """Another would share the KV heads out evenly, and be wrong without a word."""
    is_uneven = getattr(attention, ATTRIBUTE).kv_of_head is not None
    if is_uneven and transformers_internals.backend_of(attention.config) != BACKEND:
        raise RuntimeError(f"pruning has left uneven groups of heads, which need {BACKEND!r}")
