"""Registering kernels as torch operators, which tracing and meta tensors can see."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from attnhead_ext.ops import _backend

_LIBRARY = torch.library.Library("attnhead_ext", "DEF")


def define_operator(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """`run` takes a Backend and the schema's arguments. `allocate` gives its outputs, unfilled."""

    def on_device(*arguments: Any) -> Any:
        with torch.cuda.device(arguments[0].get_device()):  # does nothing for a CPU tensor
            return run(_backend.backend_for(arguments[0]), *arguments)

    name = _LIBRARY.define(schema)
    for dispatch_key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, on_device, dispatch_key)
    torch.library.register_fake(f"attnhead_ext::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.attnhead_ext, name).default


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
