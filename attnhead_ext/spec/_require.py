"""Single checks on users' arguments. An error names the argument, what it was and must be."""

from numbers import Real

import torch
from torch import Tensor

# As in csrc/common, which a test holds them to.
MAX_LENGTH = 1 << 29
MAX_HEAD_DIM = 1024

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_NUMBERS = (float, int, Real)  # the abstract class is slow to ask, so it goes last

Named = tuple[str, Tensor]


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is sparse or nested, and must be a dense tensor")


def require_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, and must be float16, bfloat16, float32 or float64"
        )


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be True or False")


def require_number(name: str, value: object) -> None:
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a number")


def require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__"):
            raise TypeError(f"{name} is a {type(size).__name__}, and must be an integer")
        if size < 1:
            raise ValueError(f"{name} is {size}, and must be at least 1")


def require_same_size(what: str, name: str, size: int, other_name: str, other_size: int) -> None:
    if size != other_size:
        raise ValueError(f"{name} has {size} {what}, but {other_name} has {other_size}")


def require_same_device(one: Named, other: Named) -> None:
    if one[1].device != other[1].device:
        raise ValueError(f"{one[0]} is on {one[1].device}, but {other[0]} is on {other[1].device}")


def require_shape(name: str, tensor: Tensor, meaning: str, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, and must have {meaning}, {list(shape)}"
        )


def require_broadcast(name: str, tensor: Tensor, whose: str, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, which does not broadcast to {whose} "
            f"{list(shape)}"
        )
