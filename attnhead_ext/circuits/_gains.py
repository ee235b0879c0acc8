"""Finding the norm that a tensor has just come through, as a linear map with its scale left out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from attnhead_ext.capture import Attachment
from attnhead_ext.circuits._stream import (
    SCALINGS,
    Role,
    StreamTracer,
    is_product,
    nodes_before,
    place_of_scale,
    role_of,
    widened,
    with_role,
)
from attnhead_ext.probing import half_the_digits


class Gain(NamedTuple):
    factors: Tensor  # [d_model], or one number for all
    centres: bool = False

    def centred(self, weight: Tensor, dim: int) -> Tensor:
        return weight - weight.mean(dim, keepdim=True) if self.centres else weight

    def read_through(self, weight: Tensor) -> Tensor:
        """`weight` is [..., d_model, outputs]."""
        return self.centred(self.factors.to(weight)[:, None] * weight, -2)

    def written_through(self, weight: Tensor) -> Tensor:
        """`weight` is [..., inputs, d_model]."""
        return self.centred(weight, -1) * self.factors.to(weight)


class GainTracer(StreamTracer):
    """It also follows the norms that come before any head."""

    def __init__(self, attached: Attachment) -> None:
        super().__init__(attached, holds_scales=True)
        self._normalised: dict[Any, Tensor] = {}  # by node, before their gains
        self._sums: dict[Any, Tensor] = {}  # the stream, each time that a module adds to it
        # Products with a vector that nothing has used yet, each with its two factors.
        self._unused_gains = WeakTensorKeyDictionary()

    def gain_before(self, x: Tensor, start: Tensor | None = None) -> Gain | None:
        """Since the latest norm, addition to the stream, or `start`. None if the way from there is
        not one factor for each feature, the same for every token."""
        known = self._sums | self._normalised | ({} if start is None else {start.grad_fn: start})
        node = x.grad_fn
        while node not in known:
            if node is None or not role_of(node) or is_product(node):
                return Gain(torch.ones(1)) if role_of(node) < Role.HEAD else None
            inputs = node.next_functions[
                node.name().endswith("CopyBackwards") :
            ]  # its source alone
            node, *others = [own for own, _ in inputs if role_of(own)] or [None]
            if others:
                return None
        base = known[node]
        if base.shape[-1] != x.shape[-1]:
            return None
        ramp = torch.linspace(1, 2, x.shape[-1]).to(x)
        gains, ramped = (
            widened(torch.autograd.grad(x, base, seed.expand_as(x), True)[0]).flatten(0, -2)
            for seed in (torch.ones_like(ramp), ramp)
        )
        is_read = gains.any(1)  # the model may have left some tokens out
        factors, tolerance = gains[is_read.byte().argmax()], half_the_digits([x, base])
        if (ramped[is_read] - factors * ramp).abs().gt(tolerance * factors.abs().max()).any():
            return None
        return Gain(factors, node in self._normalised and _is_centred(base.detach()))

    def norms_before(self, x: Tensor) -> int:
        """How many lie on the stream's way to `x`."""
        nodes = nodes_before(x, lambda node: node not in self.entries) - self.entries.keys()
        return sum(node in self._normalised and role_of(node) is Role.STREAM for node in nodes)

    def follows_norm_of(self, x: Tensor) -> bool:
        return not isinstance(x, nn.Parameter)

    def apply(self, func: Any, name: str, is_in_place: bool, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        gains = [self._unused_gains.pop(x, None) for x in tensors]
        at = place_of_scale(tensors) if name in SCALINGS else None
        if (
            at is not None
            and tensors[0].ndim == tensors[1].ndim
            and self.follows_norm_of(tensors[1 - at])
        ):
            if (gain := gains[1 - at]) is not None and at == 1:  # as in `gain * x / std`
                return self.apply(func, name, False, (gain[1], tensors[1]), kwargs) * gain[0]
            result = super().apply(func, name, is_in_place, args, kwargs)
            # Outside the stream, the graph starts afresh here.
            is_direct = role_of(result.grad_fn) >= Role.HEAD
            own = result.clone() if is_direct else result.detach().requires_grad_().clone()
            self._normalised[own.grad_fn] = own if is_direct else with_role(own, Role.INDIRECT)
            return result.copy_(own) if is_in_place else own.clone()
        roles, entries = {role_of(x.grad_fn) for x in tensors}, len(self.entries)
        result = super().apply(func, name, is_in_place, args, kwargs)
        if name == "mul" and len(tensors) == 2 and tensors[0].ndim + tensors[1].ndim > 2:
            vector, other = sorted(tensors, key=lambda x: x.ndim)
            if vector.ndim == 1 and not is_in_place:
                self._unused_gains[result] = vector, other
        if name == "add" and (len(self.entries) > entries or roles == {Role.INDIRECT, Role.STREAM}):
            own = result.clone()
            self._sums[own.grad_fn] = own
            return result.copy_(own) if is_in_place else own.clone()
        return result


def _is_centred(normalised: Tensor) -> bool:
    x, rounding = widened(normalised), max(torch.finfo(normalised.dtype).eps / 2, 1e-4)
    return bool(x.mean(-1).abs().max() <= rounding * x.square().mean().sqrt())
