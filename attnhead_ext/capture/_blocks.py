"""One layer's weights, in a family that we know."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext import spec
from attnhead_ext.capture import _families
from attnhead_ext.capture._attachment import Attachment
from attnhead_ext.capture._transformers.layers import (
    BackendLayer,
    built_kv_heads,
    is_transformers_model,
)

_HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim")


class ModelBlock:
    def __init__(self, model: Any, path: str, layer: BackendLayer, task: str) -> None:
        self.family = family = _families.family_of(model, path, layer, task)
        self.layer, self.module = layer, family.block_at(model, path)
        self.attention = attention = model.get_submodule(path)
        self.d_head: int = next(filter(None, (getattr(attention, x, 0) for x in _HEAD_SIZES)))
        self.group = layer.built // built_kv_heads(attention, layer)
        # The path, in the base model, of the encoder or decoder whose residual stream it writes to.
        inner = (
            path if model.base_model is model else path.removeprefix(f"{model.base_model_prefix}.")
        )
        self.stack = re.sub(r"\.?\w+\.\d.*", "", inner, count=1)
        for name in (*family.qkv, family.out) if layer.heads else ():
            part = self.module.get_submodule(name)
            if type(part) is not nn.Linear and not is_transposed(part):
                raise NotImplementedError(
                    f"{name} of this {model.config.model_type} model is a {type(part).__module__}."
                    f"{type(part).__name__}; merge adapters and undo quantization first"
                )

    def weights(self) -> list[Tensor]:
        """W_Q, W_K and W_V, [heads, d_model, d_head], and W_O, [heads, d_head, d_model]."""
        heads = self.layer.heads
        kv_heads, _ = spec.kv_heads_left(heads, self.group)
        matrices = map(self._matrix, self.family.qkv)
        reading = [x.view(len(x), -1, self.d_head).transpose(0, 1) for x in matrices]
        if self.family.interleaves:
            reading = [reading[0][part::3] for part in range(3)]
        elif len(reading) == 1:
            reading = list(reading[0].split_with_sizes([len(heads), *[len(kv_heads)] * 2]))
        q, k, v = reading
        own = [kv_heads.index(head // self.group) for head in heads]
        return [q, k[own], v[own], self.out_weights()]

    def out_weights(self) -> Tensor:
        """W_O alone."""
        weight, scale = self._matrix(self.family.out), self.family.out_scale
        weight = weight if scale is None else weight * self.module.get_parameter(scale).detach()
        return torch.unflatten(weight, 0, (-1, self.d_head))

    @property
    def out_norm(self) -> nn.Module | None:
        path = self.family.out_norm
        return None if path is None else self.module.get_submodule(path)

    @property
    def stream_norms(self) -> list[nn.Module]:
        """Those that the residual stream itself goes through, after attention."""
        middle = self.family.middle_norm
        return [
            *map(self.module.get_submodule, () if middle is None else (middle, self.family.norm))
        ]

    def _matrix(self, path: str) -> Tensor:
        """[inputs, outputs]"""
        part: Any = self.module.get_submodule(path)
        weight: Tensor = part.weight.detach()
        return weight if is_transposed(part) else weight.T


def blocks_of(attached: Attachment, task: str) -> list[ModelBlock]:
    return [
        ModelBlock(attached.model, *x, task) for x in attached.transformers_layers(task).items()
    ]


def blocks_of_one_stream(attached: Attachment, task: str) -> list[ModelBlock]:
    """For the tasks that follow the residual stream to the logits."""
    blocks = blocks_of(attached, task)
    if not block_modules(attached):
        raise NotImplementedError(
            f"{task} needs one residual stream from the embeddings to the logits, which the "
            f"{attached.family} family has not"
        )
    return blocks


def block_modules(attached: Attachment) -> list[nn.Module]:
    """Each layer's, or none unless the model is of a family that we know."""
    layers = attached.models.layers
    if not is_transformers_model(attached.model) or len(layers) != len(attached.sites):
        return []
    return _families.modules_of_one_stream(attached.model, layers)


def is_transposed(projection: nn.Module) -> bool:
    """GPT-2's projections keep their weight as [inputs, outputs]."""
    return type(projection).__name__ == "Conv1D"
