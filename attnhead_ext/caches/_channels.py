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

_LARGEST_SCALE = 256  # so that a scaled query fits float16


@stored
class Channels(NamedTuple):
    """From a cache's first tokens. Each is [batch, heads or kv heads, 1, dim], in K's dtype."""

    factors: Tensor  # 1 / scale. They are powers of two, so that scaling rounds nothing
    shifts: Tensor  # -mean / scale
    scales_by_head: Tensor

    @staticmethod
    def of(
        k: Tensor, real: Tensor, kv_of_head: list[int], may_shift: bool, rotary_share: float
    ) -> "Channels":
        """`real` is [batch, tokens]. `rotary_share` is below 1 if only the first channels turn."""
        counted, x = real[:, None, :, None], k.detach().float()
        count = counted.sum(2, keepdim=True).clamp(min=1)
        means = x.where(counted, 0).sum(2, keepdim=True) / count * may_shift
        # Such channels turn away from their first mean, and into their partners.
        half = int(k.shape[3] * rotary_share) // 2 if rotary_share < 1 else 0
        means[..., : 2 * half] = 0
        variance = (x - means).where(counted, 0).square().sum(2, keepdim=True) / count
        turning = variance[..., : 2 * half]
        turning.copy_((turning + turning.roll(half, 3)) / 2)
        # None is scaled up, since a few tokens can be alike by chance.
        relative = (variance / variance.median(3, keepdim=True).values).nan_to_num(1, 1).sqrt()
        scales = relative.clamp(1, _LARGEST_SCALE).log2().round().exp2().to(k.dtype)
        return Channels(1 / scales, -means.to(k.dtype) / scales, spec.select(scales, 1, kv_of_head))

    def levelled(self, k: Tensor) -> Tensor:
        return torch.addcmul(self.shifts, k, self.factors)

    def restored(self, k: Tensor) -> Tensor:
        return (k - self.shifts) / self.factors

    def selected(self, sequences: Tensor) -> "Channels":
        return Channels(*(x.index_select(0, sequences) for x in self))
