"""Gradients with respect to tensors that a hook puts into a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext.capture import interface_of, is_sharded


class Gate(NamedTuple):
    layer: int
    leaf: Tensor
    is_in_graph: bool  # not under no_grad, as in the forward pass of a reentrant checkpoint


def new_gate(layer: int, like: Tensor, shape: tuple[int, ...], value: float) -> Gate:
    dtype = torch.promote_types(like.dtype, torch.float32)
    leaf = like.new_full(shape, value, dtype=dtype, requires_grad=True)
    return Gate(layer, leaf, torch.is_grad_enabled())


@contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """With gradients on, and the weights frozen where that is safe."""
    # FSDP would keep for good what it finds in its first run.
    freezable = [] if is_sharded(model) else interface_of(model).freezable_parameters()
    learned = [x for x in freezable if x.requires_grad]
    try:
        for x in learned:
            x.requires_grad = False
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for x in learned:
            x.requires_grad = True


def gradients(model: nn.Module, loss: Tensor, gates: list[Gate], keep_graph: bool) -> list[Tensor]:
    if all(gate.is_in_graph for gate in gates):
        leaves = [gate.leaf for gate in gates]
        return list(
            torch.autograd.grad(loss, leaves, retain_graph=keep_graph, materialize_grads=True)
        )
    # A reentrant checkpoint allows only a whole backward pass, which also reaches the weights.
    before = [(x, x.grad) for x in model.parameters()]
    for x in (*model.parameters(), *(gate.leaf for gate in gates)):
        x.grad = None
    try:
        if loss.requires_grad:
            loss.backward(retain_graph=keep_graph)
    finally:
        for x, gradient in before:
            x.grad = gradient
    for gate in gates:
        if gate.leaf.grad is None and not gate.is_in_graph:
            raise RuntimeError(f"the model runs layer {gate.layer} without gradients")
    return [torch.zeros_like(x.leaf) if x.leaf.grad is None else x.leaf.grad for x in gates]
