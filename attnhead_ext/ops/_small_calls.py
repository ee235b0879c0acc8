"""A short way to the CPU kernels, for calls so small that the usual checks would take longer.

It serves plain inference, and leaves what it can to the binding's own checks.
"""

import torch
from torch import Tensor

from attnhead_ext.ops import _arguments, _backend, _decode
from attnhead_ext.ops._library import is_ordinary, needs_gradient
from attnhead_ext.ops._problem import plain_export


def try_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    from_start: bool = False,
    grouped: bool = True,
) -> Tensor | None:
    """None for any other call, valid or not. The usual way then runs it, or says what is wrong."""
    if torch.compiler.is_compiling() or not type(q) is type(k) is type(v) is Tensor:
        return None
    inputs = (q, k, v)
    if not q.is_cpu or needs_gradient(inputs) or k.is_nested:
        return None
    kv_shape = k.shape
    if len(kv_shape) != 4 or kv_shape[2] >= _decode.FEWEST_KEYS_TO_SPLIT:
        return None
    if not is_ordinary(inputs) or torch._C._is_any_autocast_enabled():
        return None
    shape, backend = q.shape, _backend.backend_for(q)
    if not (
        len(shape) == 4
        and shape[0] == kv_shape[0]
        and (grouped or shape[1] == kv_shape[1])
        and kv_shape == v.shape
        and q.dtype is k.dtype is v.dtype in _arguments.FLOAT_DTYPES
        and type(causal) is bool
        and backend.cuda is None
    ):
        return None
    fields = plain_export(q, k, v, _arguments.resolve_scale(scale, shape[3]), causal, from_start)
    out = torch.empty_like(q) if q.is_contiguous() else q.new_empty(shape)
    try:
        if _decode.fits_shape(shape):
            backend.kernels.decode(fields, (out, None, None, None, None))
        else:
            backend.kernels.attention(fields, (out, None, None, None))
    except ValueError:
        return None
    return out
