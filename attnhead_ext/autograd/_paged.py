"""The operator for attention over pages, which has no derivatives."""

from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from torch import Tensor

from attnhead_ext import kernels
from attnhead_ext.autograd._operator import ByName, Context, Operator, Tensors
from attnhead_ext.autograd._routes import ordinary_gradient
from attnhead_ext.spec import Problem


def attend_paged(problem: Problem, needs_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Returns (out, lse or None). A model may call it with gradients on; backward is refused."""
    if ordinary_gradient(problem) is False:
        out, lse, _ = kernels.on_device(kernels.forward, problem.q, problem, needs_lse, False)
        return out, lse
    if any(hasattr(x, "device_mesh") for x in problem.tensors()):
        raise TypeError("paged attention takes no DTensor: give each rank its own heads' pages")
    out, lse = _paged_attention(_PagedInputs(problem))
    return out, lse if needs_lse else None


class _PagedInputs(NamedTuple):
    problem: Problem


class _PagedAttention(Operator[_PagedInputs]):
    name, arguments, returns = "_paged_attention", _PagedInputs, "(Tensor, Tensor)"

    def allocate(self, call: _PagedInputs) -> Tensors:
        return kernels.new_results(call.problem, True, False)[:2]

    def run(self, backend: kernels.Backend, call: _PagedInputs) -> Tensors:
        return kernels.forward(backend, call.problem, True, False)[:2]

    def takes_more_batch_dimensions(self, call: _PagedInputs) -> bool:
        return False

    def gradients(self, ctx: Context, needed: Mapping[str, bool], of_outputs: Tensors) -> ByName:
        _refuse_derivatives()

    def tangents(self, ctx: Context, of_arguments: ByName) -> Tensors:
        _refuse_derivatives()


def _refuse_derivatives() -> NoReturn:
    raise NotImplementedError(
        "attention over pages has no derivatives. Train with dense K and V, and no paged cache"
    )


_paged_attention = _PagedAttention()
