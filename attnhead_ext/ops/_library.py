"""Registering kernels as torch operators, which tracing, meta tensors and torch.func can see.

An operator's derivatives sit at its Autograd dispatch key, as those of torch's own operators do, so
each level of torch.func finds them, inside compiled and exported graphs too. `register_autograd`
has no forward mode and would give zero tangents, and a Function around an operator is lost in
tracing.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from attnhead_ext.ops import _backend
from attnhead_ext.ops._backend import Backend

_LIBRARY = torch.library.Library("attnhead_ext", "DEF")

# What the dispatcher knows of an ordinary tensor, and of a thread with no mode or transform.
_ORDINARY_NAMES = ("CPU", "CUDA", "ADInplaceOrView", "BackendSelect")
_ORDINARY_NAMES_PER_DEVICE = ("AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_UNUSUAL_KEYS = ~reduce(
    torch.DispatchKeySet.add,
    map(torch._C._dispatch_key_parse, _ORDINARY_NAMES + _ORDINARY_NAMES_PER_DEVICE),
    torch.DispatchKeySet(torch.DispatchKey.CPU),
).raw_repr()

Tensors = Sequence[Tensor | None]


def is_ordinary(arguments: Iterable[object]) -> bool:
    """Whether torch's dispatcher would do nothing with these but call the kernel.

    Then it can be left out, which saves most of a small call's time.
    """
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for argument in arguments:
        if argument is not None and isinstance(argument, Tensor):
            keys |= torch._C._dispatch_keys(argument).raw_repr()
    return not keys & _UNUSUAL_KEYS


def needs_gradient(arguments: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def on_device(run: Callable[..., Any], tensor: Tensor, *arguments: Any) -> Any:
    """Calls `run` with the tensor's Backend and the arguments."""
    if not tensor.is_cuda:
        return run(_backend.backend_for(tensor), *arguments)
    with torch.cuda.device(tensor.get_device()):
        return run(_backend.backend_for(tensor), *arguments)


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its search for transforms, which our callers have dealt with."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


class Operator(torch.autograd.Function):
    """One operator, and its autograd Function.

    Its tensor arguments all have the same batch dimensions, in which some have a size of 1.
    """

    schema: str

    @staticmethod
    def allocate(*arguments: Any) -> Any:
        """The outputs, unfilled."""
        raise NotImplementedError

    @staticmethod
    def run(backend: Backend, *arguments: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def save(ctx: Any, arguments: Sequence[Any], outputs: Any) -> None:
        """Keeps what `gradients` and `tangents` need, with `keep`."""
        raise NotImplementedError

    @staticmethod
    def gradients(ctx: Any, *of_outputs: Any) -> Tensors:
        """Those of the first few arguments."""
        raise NotImplementedError

    @staticmethod
    def tangents(ctx: Any, *of_arguments: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def takes_more_batch_dimensions(*arguments: Any) -> bool:
        return True

    @classmethod
    def forward(cls, ctx: Any, *given: Any) -> Any:
        *arguments, compute = given
        outputs = compute(*arguments)
        ctx.set_materialize_grads(False)
        cls.save(ctx, arguments, outputs)
        return outputs

    @classmethod
    def backward(cls, ctx: Any, *of_outputs: Any) -> Any:
        found = () if all(x is None for x in of_outputs) else cls.gradients(ctx, *of_outputs)
        return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

    @classmethod
    def jvp(cls, ctx: Any, *of_arguments: Any) -> Any:
        levels = [level.key() for level in torch._C._functorch.get_interpreter_stack() or ()]
        if levels.count(torch._C._functorch.TransformType.Jvp) > 1:
            raise NotImplementedError(
                "torch drops the outer tangent in a jvp of a jvp through a custom Function. "
                "Make one of the two a reverse-mode derivative, as torch.func.hessian does"
            )
        return cls.tangents(ctx, *of_arguments)


def keep(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def register(function: type[Operator]) -> Callable[..., Any]:
    """Returns what calls the operator."""
    name, apply = _LIBRARY.define(function.schema), plain_apply(function)
    operator = getattr(torch.ops.attnhead_ext, name).default
    methods = {x: staticmethod(getattr(function, x)) for x in ("forward", "backward", "jvp")}
    one_level: Any = type(function.__name__, (_SingleLevelFunction,), methods)

    def kernel(*arguments: Any) -> Any:
        return on_device(function.run, arguments[0], *arguments)

    def with_derivatives(*arguments: Any) -> Any:
        # A Function turns both modes off, but the outer levels of torch.func need them.
        modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            return one_level.apply(*arguments, partial(_below_autograd, operator, *modes))

    def call(*arguments: Any) -> Any:
        if not is_ordinary(arguments):
            return operator(*arguments)
        return apply(*arguments, kernel) if needs_gradient(arguments) else kernel(*arguments)

    for key, implementation in (("CPU", kernel), ("CUDA", kernel), ("Autograd", with_derivatives)):
        _LIBRARY.impl(name, implementation, key)
    torch.library.register_fake(operator, function.allocate, lib=_LIBRARY)
    torch.library.register_vmap(operator, partial(_batched, function, operator), lib=_LIBRARY)
    return call


def _below_autograd(operator: Any, reverse_mode: bool, forward_mode: bool, *arguments: Any) -> Any:
    with (
        torch.set_grad_enabled(reverse_mode),
        forward_ad._set_fwd_grad_enabled(forward_mode),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return operator(*arguments)


def _batched(
    function: type[Operator], operator: Any, info: Any, dims: Sequence[int | None], *arguments: Any
) -> tuple[Any, int]:
    """vmap's dimension becomes one more batch dimension of every tensor, without a copy."""

    def in_front(x: Tensor, dim: int | None) -> Tensor:
        return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

    pairs = zip(arguments, dims, strict=True)
    moved = [in_front(x, dim) if isinstance(x, Tensor) else x for x, dim in pairs]
    if function.takes_more_batch_dimensions(*moved):
        return operator(*moved), 0
    examples = [
        operator(*(x[index] if isinstance(x, Tensor) else x for x in moved))
        for index in range(info.batch_size)
    ]
    per_output = zip(*examples, strict=True)
    return tuple(None if parts[0] is None else torch.stack(parts) for parts in per_output), 0
