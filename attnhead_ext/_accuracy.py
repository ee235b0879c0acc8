"""The accuracy rule that the tests, the benchmark and `attnhead check` hold every kernel to.

The largest error against float64 may be twice that of plain PyTorch in the same dtype, three times
for gradients, plus c * eps * max(1, largest exact value). eps is that of the inputs, and c is 2
in 16 bits and otherwise 64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

Tensors = Tensor | tuple[Tensor, ...]
Function = Callable[..., Tensors]


@dataclass(frozen=True)
class Error:
    found: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.found <= self.allowed  # False for NaN


def value_and_gradients(
    function: Function, inputs: Sequence[Tensor], grad: Tensors
) -> list[Tensor]:
    """`grad` has the form of what `function` returns."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outs = _as_tuple(function(*leaves))
    return [*map(Tensor.detach, outs), *torch.autograd.grad(outs, leaves, grad)]


def measure_errors(
    ours: Function, reference: Function, inputs: Sequence[Tensor], grad: Tensors
) -> list[Error]:
    """The errors of the outputs, and then of each input's gradient."""
    results = value_and_gradients(ours, inputs, grad)
    plain = value_and_gradients(reference, inputs, grad)
    wide_grads = tuple(map(Tensor.double, _as_tuple(grad)))
    exact = value_and_gradients(reference, [tensor.double() for tensor in inputs], wide_grads)
    factors = [2] * len(wide_grads) + [3] * len(inputs)
    return list(map(partial(_error, inputs[0].dtype), results, plain, exact, factors))


def measure_inference_errors(
    ours: Function, reference: Function, inputs: Sequence[Tensor]
) -> list[Error]:
    """The errors of the outputs when no gradient is wanted, where other kernels may run."""
    with torch.no_grad():
        results, plain = _as_tuple(ours(*inputs)), _as_tuple(reference(*inputs))
        exact = _as_tuple(reference(*(tensor.double() for tensor in inputs)))
    return list(map(partial(_error, inputs[0].dtype, factor=2), results, plain, exact))


def seeded(function: Function) -> Function:
    """The function with the same dropout mask at every call. It resets torch's generator."""

    def call(*inputs: Tensor) -> Tensors:
        torch.manual_seed(1)
        return function(*inputs)

    return call


def _as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
    return tensors if isinstance(tensors, tuple) else (tensors,)


def _error(dtype: torch.dtype, result: Tensor, plain: Tensor, exact: Tensor, factor: int) -> Error:
    if (result.shape, result.dtype) != (plain.shape, plain.dtype):
        return Error(found=torch.inf, allowed=0.0)
    c = 2 if dtype.itemsize == 2 else 64
    floor = c * torch.finfo(dtype).eps * max(1.0, _largest(exact[exact.isfinite()]))
    return Error(_distance(result, exact), factor * _distance(plain, exact) + floor)


def _distance(result: Tensor, exact: Tensor) -> float:
    """The lse of a row with no key is -inf in both."""
    return _largest((result - exact).masked_fill(result == exact, 0))


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
