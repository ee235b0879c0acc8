"""`attention_paged` on dense K and V, so that the dense reference can check it."""

from typing import Any

import torch
from torch import Tensor

import attnhead_ext as ah
from attnhead_ext.spec import PAGE_STEP

_INT8_STEP = 1 / 32


def exact_in_int8(x: Tensor) -> Tensor:
    """Rounded to values that `attention_in_pages` stores without loss."""
    return (x / _INT8_STEP).round().clamp(-63, 63) * _INT8_STEP


def attention_in_pages(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, int8: bool, **options: Any
) -> Any:
    """Each KV head has its own pages, which lie in reverse order."""
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % PAGE_STEP)) for x in (k, v))
    batch, kv_heads = k.shape[:2]
    k, v = (x.reshape(-1, PAGE_STEP, x.shape[3]).flip(0) for x in (k, v))
    table = torch.arange(len(k), device=k.device).flip(0).view(batch, kv_heads, -1)
    if int8:  # neighbours have different scales, and so have a token's K and V
        scales = _INT8_STEP / (1 + torch.arange(PAGE_STEP, device=k.device) % 2)
        options |= {
            "k_scales": scales.repeat(len(k), 1),
            "v_scales": scales.flip(0).repeat(len(k), 1),
        }
        k = (k / options["k_scales"][..., None]).nan_to_num(77).to(torch.int8)
        v = (v / options["v_scales"][..., None]).nan_to_num(77).to(torch.int8)
    return ah.attention_paged(q, k, v, table, kv_lengths[:, None].expand(-1, kv_heads), **options)
