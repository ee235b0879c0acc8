"""Which of the two routes a call takes.

Ordinary tensors, under no mode or transform, go straight to the kernels, which saves most of a
small call's time. All others go through torch's dispatcher, to our operators.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhead_ext import kernels
from attnhead_ext.autograd._torch_internals import is_under_a_transform

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def ordinary_gradient(arguments: tuple[object, ...]) -> bool | None:
    """Whether these tensors and numbers need a gradient, or None if they are not ordinary."""
    if is_dynamo_compiling() or is_under_a_transform():
        return None
    return kernels.survey(_PLAIN_TYPES, arguments) and torch.is_grad_enabled()


def is_ordinary(arguments: tuple[object, ...]) -> bool:
    """Whether torch's dispatcher would do nothing with these but call the kernel."""
    return ordinary_gradient(arguments) is not None


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether its elements are at hand: not on a GPU, and not in a trace."""
    return kernels.is_on_host(tensor) and is_ordinary((tensor,))


def is_exporting_to_onnx() -> bool:
    """ONNX has none of our operators, so they are then written out in torch's plain ones."""
    is_tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return is_tracing and torch.onnx.is_in_onnx_export()
