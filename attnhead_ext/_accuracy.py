"""The accuracy rule that the tests, the benchmark and `attnhead check` hold every kernel to.

The largest error against float64 may be twice that of plain PyTorch in the same dtype, three times
for gradients, plus c * eps * max(1, largest exact value). eps is that of the inputs, and c is 2
in 16 bits and otherwise 64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhead_ext import reference as _reference
from attnhead_ext._unfused import statistics_of, weight_on
from attnhead_ext.functional import head_stats
from attnhead_ext.spec import HeadStats, stats_by_name, stats_from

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
    outs = as_tuple(function(*leaves))
    return [*map(Tensor.detach, outs), *torch.autograd.grad(outs, leaves, grad)]


def measure_errors(
    ours: Function, reference: Function, inputs: Sequence[Tensor], grad: Tensors
) -> list[Error]:
    """The errors of the outputs, and then of each input's gradient."""
    return training_errors(value_and_gradients(ours, inputs, grad), reference, inputs, grad)


def training_errors(
    results: Sequence[Tensor], reference: Function, inputs: Sequence[Tensor], grad: Tensors
) -> list[Error]:
    """`results` are as from `value_and_gradients`."""
    plain = value_and_gradients(reference, inputs, grad)
    wide_grads = tuple(map(Tensor.double, as_tuple(grad)))
    exact = value_and_gradients(reference, [tensor.double() for tensor in inputs], wide_grads)
    factors = [2] * len(wide_grads) + [3] * len(inputs)
    return list(map(partial(_error, inputs[0].dtype), results, plain, exact, factors))


@torch.no_grad()
def measure_inference_errors(
    ours: Function, reference: Function, inputs: Sequence[Tensor]
) -> list[Error]:
    """The errors of the outputs when no gradient is wanted, where other kernels may run."""
    return inference_errors(as_tuple(ours(*inputs)), reference, inputs)


@torch.no_grad()
def inference_errors(
    results: Sequence[Tensor], reference: Function, inputs: Sequence[Tensor]
) -> list[Error]:
    plain = as_tuple(reference(*inputs))
    exact = as_tuple(reference(*(tensor.double() for tensor in inputs)))
    return list(map(partial(_error, inputs[0].dtype, factor=2), results, plain, exact))


def seeded(function: Function) -> Function:
    """The function with the same dropout mask at every call. It resets torch's generator."""

    def call(*inputs: Tensor) -> Tensors:
        torch.manual_seed(1)
        return function(*inputs)

    return call


def as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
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


def statistics_errors(
    q: Tensor, k: Tensor, targets: Tensor, found: HeadStats | None = None, **options: Any
) -> dict[str, Error]:
    """Those of `head_stats`, which are held to float32's rule whatever the inputs' dtype.

    The error of argmax is by how much its key's weight falls short of the largest.
    """
    found = found or head_stats(q, k, targets=targets, **options)

    def from_the_reference(dtype: torch.dtype) -> tuple[Tensor, HeadStats]:
        keys = k.shape[-2]
        identity = torch.eye(keys, dtype=dtype, device=k.device).expand(*k.shape[:-1], keys)
        pattern, lse = _reference.attention(
            q.to(dtype), k.to(dtype), identity, return_lse=True, **options
        )
        key_max = None if found.key_max is None else pattern.amax(-2)
        usual = statistics_of(pattern, lse, targets)._asdict()
        return pattern, stats_from(usual | {"key_max": key_max})

    dtype = torch.promote_types(q.dtype, torch.float32)
    (_, plain), (pattern, exact) = map(from_the_reference, (dtype, torch.float64))
    errors = {
        name: _error(dtype, result, getattr(plain, name), getattr(exact, name), factor=2)
        for name, result in stats_by_name(found).items()
        if result is not None and name != "argmax"
    }
    if found.argmax is not None and exact.argmax is not None:
        weights = [weight_on(pattern, key) for key in (found.argmax, exact.argmax)]
        wrongly_blind = ((found.argmax < 0) != (exact.argmax < 0)).any()
        allowed = 64 * torch.finfo(dtype).eps
        errors["argmax"] = Error(torch.inf if wrongly_blind else _distance(*weights), allowed)
    return errors
