"""Bringing K's channels to one size before they are rounded to int8.

Some models have a few huge channels, which would leave the others no digits. So each channel's mean
is taken off, and it is divided by a scale. The query is multiplied by that scale instead. The mean
shifts a whole row of scores alike, which changes nothing unless they have a cap or a sink.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.compat import stored

_SMALLEST_VARIANCE = 0.25  # over the channels' mean one, since a few tokens can be alike by chance


@stored
class Channels(NamedTuple):
    """From a cache's first tokens. Each is [batch, heads or kv heads, 1, dim], in K's dtype."""

    factors: Tensor  # 1 / scale. They are powers of two, so that scaling rounds nothing
    shifts: Tensor  # -mean / scale
    scales_by_head: Tensor

    @staticmethod
    def of(k: Tensor, real: Tensor, kv_of_head: list[int], may_shift: bool) -> "Channels":
        """`real` is [batch, tokens]."""
        counted, x = real[:, None, :, None], k.detach().float()
        count = counted.sum(2, keepdim=True).clamp(min=1)
        means = x.where(counted, 0).sum(2, keepdim=True) / count * may_shift
        variance = (x - means).where(counted, 0).square().sum(2, keepdim=True) / count
        relative = (variance / variance.mean(3, keepdim=True)).nan_to_num(1)
        scales = relative.clamp(min=_SMALLEST_VARIANCE).log2().div(2).round().exp2().to(k.dtype)
        return Channels(1 / scales, -means.to(k.dtype) / scales, spec.select(scales, 1, kv_of_head))

    def levelled(self, k: Tensor) -> Tensor:
        return torch.addcmul(self.shifts, k, self.factors)

    def restored(self, k: Tensor) -> Tensor:
        return (k - self.shifts) / self.factors

    def selected(self, sequences: Tensor) -> "Channels":
        return Channels(*(x.index_select(0, sequences) for x in self))
