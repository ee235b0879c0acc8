"""The proof that a run was followed rightly: what was added to the stream sums to what is read.

With gates and the norms' scales held, the stream is linear in the heads' outputs and in the other
parts. Each part's share is then its value times its gradient. If an operation bends the stream, or
hides a norm from us, the shares do not add up.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhead_ext.capture import Arguments, Attachment
from attnhead_ext.circuits._stream import StreamTracer, widened
from attnhead_ext.probing import differentiating, half_the_digits


def shares_of_heads(
    tracer: StreamTracer, score: Tensor, ends: Sequence[Tensor], task: str
) -> list[Tensor | None]:
    """[heads] for each of the tracer's calls, or None if it has no direct path to the score.

    The score depends on the stream only through its `ends`.
    """
    leaves = [*(x for _, x in tracer.heads), *tracer.parts]
    if not score.requires_grad:
        refuse(tracer, "", task)
    # In one pass, since FSDP lets go of the last norm's weight when a pass ends.
    shares = _shares([score], [torch.ones_like(score)], [*leaves, *ends])
    if not _add_up(shares[: len(leaves)], shares[len(leaves) :], _tolerance(tracer)):
        refuse(tracer, _first_to_bend(tracer, [score], [torch.ones_like(score)]), task)
    return [x if x is None else x.sum((0, 1, 3)) for x in shares[: len(tracer.heads)]]


def require_followed(attached: Attachment, arguments: Arguments, task: str) -> None:
    """Runs the model, and proves the sum wherever weights read the stream."""
    tracer = StreamTracer(attached, holds_scales=True)
    with tracer.tracing():
        arguments.given_to(attached.model)
    ends = [x for _, x in tracer.reads]
    with differentiating(attached.model):
        directions = [x.detach() for x in ends]
        if ends and not _is_sum_of_parts(tracer, ends, directions):
            refuse(tracer, _first_to_bend(tracer, ends, directions), task)


def refuse(tracer: StreamTracer, path: str, task: str) -> NoReturn:
    module = tracer.attached.model.get_submodule(path)
    where = f"{path}, a {type(module).__name__}" if path else f"{type(module).__name__}.forward"
    raise NotImplementedError(
        f"{task} cannot follow the residual stream through {where}: with gates and the norms' "
        "scales held fixed, what comes out there is not a sum of what the heads and the other "
        "parts wrote. effects works on any model"
    )


def _first_to_bend(tracer: StreamTracer, ends: list[Tensor], directions: list[Tensor]) -> str:
    paths, tensors = [x for x, _ in tracer.trail], [x for _, x in tracer.trail]
    gradients = torch.autograd.grad(ends, tensors, directions, True, allow_unused=True)
    for path, x, gradient in zip(paths, tensors, gradients, strict=True):
        if gradient is not None and not _is_sum_of_parts(tracer, [x], [x.detach()]):
            return path
    return ""


def _is_sum_of_parts(tracer: StreamTracer, ends: list[Tensor], directions: list[Tensor]) -> bool:
    shares = _shares(ends, directions, [*(x for _, x in tracer.heads), *tracer.parts])
    return _add_up(shares, [*map(_product, directions, ends)], _tolerance(tracer))


def _shares(ends: list[Tensor], directions: list[Tensor], of: list[Tensor]) -> list[Tensor | None]:
    gradients = torch.autograd.grad(ends, of, directions, retain_graph=True, allow_unused=True)
    return [g if g is None else _product(g, x) for g, x in zip(gradients, of, strict=True)]


def _product(gradient: Tensor, x: Tensor) -> Tensor:
    """What has no gradient may be anything, as in a buffer that was written over."""
    both: list[Any] = [widened(own.detach()) for own in (gradient, x)]
    gradient, x = (own.full_tensor() if hasattr(own, "full_tensor") else own for own in both)
    return torch.where(gradient != 0, gradient * x, 0)


def _add_up(
    parts: Sequence[Tensor | None], wholes: Sequence[Tensor | None], tolerance: float
) -> bool:
    own, whole = ([x for x in shares if x is not None] for shares in (parts, wholes))
    found, expected = (sum(float(x.sum()) for x in shares) for shares in (own, whole))
    size = abs(expected) + sum(float(x.norm()) ** 2 for x in own + whole) ** 0.5
    # NaN passes: it comes from the model, and the table says which heads gave it.
    return not abs(found - expected) > tolerance * size


def _tolerance(tracer: StreamTracer) -> float:
    return half_the_digits([x for _, x in tracer.heads])  # under autocast the stream is wider
