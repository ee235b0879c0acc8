"""The accuracy rule that the tests, the benchmark and `attnhead check` hold every kernel to.

The largest error against float64 may be twice that of plain PyTorch in the same dtype, three times
for gradients, plus c * eps * max(1, largest exact value). c is 2 in 16 bits, and otherwise 64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Error:
    found: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.found <= self.allowed  # False for NaN


def value_and_gradients(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def measure_errors(
    ours: Function, reference: Function, inputs: Sequence[Tensor], grad: Tensor
) -> list[Error]:
    """The errors of the output, and then of each input's gradient."""
    results = value_and_gradients(ours, inputs, grad)
    plain = value_and_gradients(reference, inputs, grad)
    exact = value_and_gradients(reference, [tensor.double() for tensor in inputs], grad.double())
    factors = [2] + [3] * len(inputs)
    return list(map(_error, results, plain, exact, factors))


def _error(result: Tensor, plain: Tensor, exact: Tensor, factor: int) -> Error:
    if (result.shape, result.dtype) != (plain.shape, plain.dtype):
        return Error(found=torch.inf, allowed=0.0)
    c = 2 if plain.element_size() == 2 else 64
    floor = c * torch.finfo(plain.dtype).eps * max(1.0, _largest(exact))
    return Error(_largest(result - exact), factor * _largest(plain - exact) + floor)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
