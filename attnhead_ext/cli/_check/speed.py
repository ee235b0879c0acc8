"""Timing each family of kernels beside what torch offers for the same job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnhead_ext as ah
from attnhead_ext._accuracy import Function, value_and_gradients
from attnhead_ext._timing import time_interleaved
from attnhead_ext._unfused import blockwise_statistics, staged_attention, unfused_attention
from attnhead_ext.cli._check.cases import Job, dtype_name
from attnhead_ext.kernels import families

_SECONDS_PER_TIMING = 0.25


@dataclass(frozen=True)
class TimedCall:
    """It is causal."""

    job: Job
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    dim: int

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads} heads"
        return f"{dtype_name(self.dtype)}, {heads}, {self.tokens} x {self.dim}"

    def speeds(self, device: torch.device) -> list[float]:
        """Torch's time over ours: forward, and where there is one, forward plus backward."""
        queries = 1 if self.job is Job.DECODING else self.tokens
        random = partial(torch.randn, device=device, dtype=self.dtype)
        q, grad = random(2, self.batch, self.heads, queries, self.dim)
        k, v = random(2, self.batch, self.kv_heads, self.tokens, self.dim)

        def speed(ours: Callable[[], object], torchs: Callable[[], object]) -> float:
            our_time, torchs_time = time_interleaved([ours, torchs], device, _SECONDS_PER_TIMING)
            return torchs_time / our_time

        if self.job is Job.STATISTICS:
            targets = torch.arange(queries, device=device)
            ours = partial(ah.head_stats, q, k, targets=targets, causal=True)
            return [speed(ours, partial(blockwise_statistics, q, k, targets, causal=True))]
        pair = self._functions()
        forward = speed(*(partial(function, q, k, v) for function in pair))
        if self.job is Job.DECODING:
            return [forward]
        return [forward, speed(*(partial(value_and_gradients, f, (q, k, v), grad) for f in pair))]

    def _functions(self) -> tuple[Function, Function]:
        if self.job is Job.STAGES:
            return partial(staged_attention, causal=True), partial(unfused_attention, causal=True)
        return partial(ah.attention, causal=True), partial(
            scaled_dot_product_attention,
            is_causal=self.job is not Job.DECODING,  # torch would put a lone query at the first key
            enable_gqa=self.heads != self.kv_heads,
        )


_FUSED = (
    TimedCall(Job.TRAINING, torch.bfloat16, 4, 16, 16, 2048, 64),
    TimedCall(Job.TRAINING, torch.bfloat16, 2, 32, 8, 2048, 128),
)
TIMED_CALLS = {
    families.SM90_FUSED: _FUSED,
    families.SM80_FUSED: _FUSED,
    families.SM80_DECODE: (TimedCall(Job.DECODING, torch.bfloat16, 8, 32, 8, 8192, 128),),
    families.SM80_STATISTICS: (TimedCall(Job.STATISTICS, torch.bfloat16, 4, 16, 16, 2048, 64),),
    families.BLOCKWISE: (
        TimedCall(Job.TRAINING, torch.float32, 4, 16, 16, 2048, 64),
        TimedCall(Job.TRAINING, torch.float32, 2, 32, 8, 1024, 128),
        TimedCall(Job.TRAINING, torch.float16, 4, 16, 16, 2048, 64),
    ),
    families.STAGES: (TimedCall(Job.STAGES, torch.float32, 4, 16, 16, 1024, 64),),
}
