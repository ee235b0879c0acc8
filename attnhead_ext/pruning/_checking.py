"""Whether a pruned model computes what it should."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture import (
    Arguments,
    evaluating,
    hidden,
    in_this_thread,
    preserved,
)
from attnhead_ext.compat import torch_internals
from attnhead_ext.probing import half_the_digits


@contextmanager
def same_random_numbers(model: nn.Module) -> Iterator[None]:
    """Some models draw them in eval mode too. The user's generators are left as they were."""
    devices = {x.get_device() for x in model.parameters() if x.is_cuda}
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(0)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(0)
        yield


def results_of(
    model: nn.Module,
    example: Arguments,
    watched: Collection[nn.Module] = (),
    expected: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The outputs of these modules, and the model's first. Its others may be a cache.

    The model goes on with the `expected` ones, or some would amplify rounding past any tolerance.
    """
    results: list[Tensor] = []

    def note(_: nn.Module, __: object, outputs: Any) -> Tensor | None:
        tensors = (x for x in torch_internals.leaves(outputs) if isinstance(x, Tensor))
        results.extend([x.clone() for x in tensors if x.is_floating_point()][:1])
        other = expected[len(results) - 1] if 0 < len(results) <= len(expected) else None
        fits = isinstance(outputs, Tensor) and other is not None and other.shape == outputs.shape
        return other.clone() if fits and other is not None else None

    with ExitStack() as stack:
        for module in (*watched, model):
            stack.enter_context(module.register_forward_hook(in_this_thread(note)))
        with (
            torch.no_grad(),
            preserved(model),
            hidden(),
            evaluating(model),
            same_random_numbers(model),
        ):
            example.with_tensors(Tensor.clone).given_to(model)
    return results


def agree(found: list[Tensor], expected: list[Tensor], rounds_alike: bool = False) -> bool:
    """To half the digits of their dtype: shorter sums round in other ways, at every layer."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    tolerance = half_the_digits([torch.zeros(())] if rounds_alike else expected)
    pairs = zip(found, expected, strict=True)
    return all(_is_close(x.cpu().double(), y.cpu().double(), tolerance) for x, y in pairs)


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """As a whole, and less strictly in each token and feature, where a fault in one would hide."""
    is_finite = expected.isfinite()
    others = (x[~is_finite].nan_to_num() for x in (found, expected))
    if not (torch.equal(found.isfinite(), is_finite) and torch.equal(*others)):
        return False
    if expected.numel() == 0:
        return True
    error, sizes = (
        torch.atleast_2d(x.where(is_finite, 0)).flatten(0, -2) for x in (found - expected, expected)
    )
    for dim in (0, 1):
        own = sizes.norm(dim=dim)
        if (error.norm(dim=dim) > 2 * tolerance * (own + own.square().mean().sqrt())).any():
            return False
    return bool(error.norm() <= tolerance * sizes.norm())
