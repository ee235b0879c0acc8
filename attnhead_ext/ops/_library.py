"""Registering kernels as torch operators, which tracing and meta tensors can see."""

import inspect
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnhead_ext.ops import _backend

_LIBRARY = torch.library.Library("attnhead_ext", "DEF")

# What the dispatcher knows of an ordinary tensor, and of a thread with no mode or transform.
_ORDINARY_NAMES = ("CPU", "CUDA", "ADInplaceOrView", "BackendSelect")
_ORDINARY_NAMES_PER_DEVICE = ("AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_UNUSUAL_KEYS = ~reduce(
    torch.DispatchKeySet.add,
    map(torch._C._dispatch_key_parse, _ORDINARY_NAMES + _ORDINARY_NAMES_PER_DEVICE),
    torch.DispatchKeySet(torch.DispatchKey.CPU),
).raw_repr()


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


def on_device(run: Callable[..., Any], tensor: Tensor, *arguments: Any) -> Any:
    """Calls `run` with the tensor's Backend and the arguments."""
    if not tensor.is_cuda:
        return run(_backend.backend_for(tensor), *arguments)
    with torch.cuda.device(tensor.get_device()):
        return run(_backend.backend_for(tensor), *arguments)


def define_operator(
    schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> Callable[..., Any]:
    """`run` takes a Backend and the schema's arguments. `allocate` gives its outputs, unfilled."""

    def kernel(*arguments: Any) -> Any:
        return on_device(run, arguments[0], *arguments)

    name = _LIBRARY.define(schema)
    for dispatch_key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, dispatch_key)
    torch.library.register_fake(f"attnhead_ext::{name}", allocate, lib=_LIBRARY)
    operator = getattr(torch.ops.attnhead_ext, name).default
    return lambda *arguments: (kernel if is_ordinary(arguments) else operator)(*arguments)


class Kernel(torch.autograd.Function):
    """Base of the Functions around operators."""

    def __init_subclass__(cls) -> None:
        # `apply` asks for this at every call, and working it out is a quarter of a small call.
        cls.forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]

    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """`apply`, behind a graph break: torch.compile fails on a `forward(*arguments)`."""
        apply = torch.compiler.disable(cls.apply) if torch.compiler.is_compiling() else cls.apply
        return apply(*arguments)


class BackwardKernel(Kernel):
    """Base of the Functions around backward kernels.

    Their results stay on the graph, so differentiating again raises instead of giving zero.
    """

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(
            "attention and masked_softmax have no second derivatives; "
            "the functions in attnhead_ext.reference do"
        )
