"""Subclasses of Tensor whose memory may not be their value. The kernels read only memory."""

from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.spec._require import require_tensor

_USUAL_HANDLER = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


class CausalLimit(NamedTuple):
    """What torch's `causal_upper_left` or `causal_lower_right` stands for."""

    queries: int
    keys: int
    from_start: bool  # the first query sits at the first key, and not the last at the last

    def as_mask(self, device: torch.device) -> Tensor:
        shown = torch.ones(self.queries, self.keys, dtype=torch.bool, device=device)
        return shown.tril(0 if self.from_start else self.keys - self.queries)


def causal_limit(mask: Any) -> CausalLimit | None:
    """None for anything but torch's CausalBias, whose module takes seconds to import."""
    if type(mask) is Tensor or not isinstance(mask, Tensor) or not hasattr(mask, "seq_len_kv"):
        return None
    bias: Any = mask
    return CausalLimit(bias.seq_len_q, bias.seq_len_kv, bias.variant.name == "UPPER_LEFT")


def value_of(name: str, tensor: Tensor, is_mask: bool = False) -> Tensor:
    """A dense tensor whose memory the kernels may read."""
    require_tensor(name, tensor)
    if not _redefines_functions(tensor):
        return tensor
    # One that computes its value on demand does so now. One that is still there afterwards lets
    # torch's own functions read its memory too, but a mask may have a meaning for attention alone.
    value = tensor.view_as(tensor)
    if _redefines_functions(value) and (is_mask or type(value).__name__ == "CausalBias"):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose memory may not hold its values. Pass a "
            "plain tensor, or as a mask torch's causal_upper_left or causal_lower_right, unchanged"
        )
    return value


def _redefines_functions(tensor: Tensor) -> bool:
    """One with its own `__torch_dispatch__` is safe: it is handed our operators to run."""
    kind: Any = type(tensor)
    if kind is Tensor or kind is torch.nn.Parameter:
        return False
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    handler = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return handler is not _USUAL_HANDLER and not isinstance(handler, BuiltinFunctionType)
