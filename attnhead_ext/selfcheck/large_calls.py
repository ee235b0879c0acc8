"""Calls that fill a GPU. Each is run several times and compared in full, and may be timed too."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnhead_ext as ah
from attnhead_ext import _accuracy
from attnhead_ext._accuracy import Function, as_tuple, value_and_gradients
from attnhead_ext._timing import time_interleaved
from attnhead_ext._unfused import blockwise_statistics, staged_attention, unfused_attention
from attnhead_ext.selfcheck.cases import Errors, Job, dtype_name

_SECONDS_PER_TIMING = 0.25
_SCORES_PER_SLICE = 1 << 23  # the reference holds several such matrices, in float64

Results = Sequence[Tensor]


@dataclass(frozen=True)
class LargeCall:
    """It is causal."""

    job: Job
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    dim: int
    softcap: float | None = None  # which takes the general kernels. SDPA has none, to time beside.

    def __str__(self) -> str:
        heads, cap = f"{self.heads}/{self.kv_heads} heads", ", capped" * bool(self.softcap)
        return f"{dtype_name(self.dtype)}, {heads}, {self.tokens} x {self.dim}{cap}"

    def prepared(self, device: torch.device) -> "Runs":
        torch.manual_seed(0)
        queries = 1 if self.job is Job.DECODING else self.tokens
        random = partial(torch.randn, device=device, dtype=self.dtype)
        q, grad = random(2, self.batch, self.heads, queries, self.dim)
        k, v = random(2, self.batch, self.kv_heads, self.tokens, self.dim)
        return Runs(self, [q, k, v], grad)


class Runs:
    """One call's inputs, and what each run of our kernels has made of them."""

    def __init__(self, call: LargeCall, inputs: list[Tensor], grad: Tensor) -> None:
        self._call, self._inputs, self._grad = call, inputs, grad
        self._device, self._kept = grad.device, list[Results]()
        self._trains = call.job in (Job.TRAINING, Job.STAGES)
        self._targets = torch.arange(call.tokens, device=self._device)
        self._ours, self._torchs = map(self._passes, self._functions())

    def run(self) -> None:
        self._kept.append(self._ours[-1]())
        torch.get_device_module(self._device).synchronize(self._device)

    def warm_up_torch(self) -> None:
        """Its libraries may first compile their kernels."""
        for call in self._torchs:
            call()
        torch.get_device_module(self._device).synchronize(self._device)

    def speeds(self) -> list[float]:
        """Torch's time over ours: forward, and where there is one, forward plus backward."""
        return list(map(self._speed, self._ours, self._torchs))

    def _speed(self, ours: Callable[[], Results], torchs: Callable[[], Results]) -> float:
        """Keeps what the last timed call gave, which ran straight after others."""
        self._kept.append(())

        def keep() -> None:
            self._kept[-1] = ours()

        our_time, torchs_time = time_interleaved([keep, torchs], self._device, _SECONDS_PER_TIMING)
        return torchs_time / our_time

    def errors(self) -> Errors:
        """Of every run. The reference takes a few KV heads at a time, so it needs little memory."""
        found = Errors([], [])
        for part in self._parts():
            inputs = list(map(part, self._inputs))
            runs = [list(map(part, results)) for results in self._kept]
            for errors in self._errors_of(runs, inputs, part(self._grad)):
                outputs = 1 if self._trains else len(errors)
                found.forward.extend(errors[:outputs])
                found.backward.extend(errors[outputs:])
        return found

    def _parts(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """Each takes some KV heads of one batch entry, or their heads, out of any tensor."""
        call, queries = self._call, self._grad.shape[2]
        step = max(_SCORES_PER_SLICE * call.kv_heads // (call.heads * queries * call.tokens), 1)

        def part(entry: int, first: int, x: Tensor) -> Tensor:
            group = x.shape[1] // call.kv_heads
            return x[entry, first * group : (first + step) * group]

        places = itertools.product(range(call.batch), range(0, call.kv_heads, step))
        return (partial(part, *place) for place in places)

    def _errors_of(
        self, runs: list[list[Tensor]], inputs: list[Tensor], grad: Tensor
    ) -> Iterator[list[_accuracy.Error]]:
        if self._call.job is Job.STATISTICS:
            for results in runs:
                found = ah.HeadStats(*results)
                q, k, _ = inputs
                yield [
                    *_accuracy.statistics_errors(q, k, self._targets, found, causal=True).values()
                ]
            return
        reference = partial(ah.reference.attention, causal=True, softcap=self._call.softcap)
        judges = {1: _accuracy.inference_judge(reference, inputs)}  # by the count of results
        if self._trains:
            judges[1 + len(inputs)] = _accuracy.training_judge(reference, inputs, grad)
        yield from (judges[len(results)](results) for results in runs)

    def _passes(self, function: Function) -> list[Callable[[], Results]]:
        def forward() -> Results:
            return as_tuple(function(*self._inputs))

        both = partial(value_and_gradients, function, self._inputs, self._grad)
        return [forward, both] if self._trains else [forward]

    def _functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Ours, and what torch offers for the same job."""
        call, targets = self._call, self._targets
        if call.job is Job.STAGES:
            return partial(staged_attention, causal=True), partial(unfused_attention, causal=True)
        if call.job is Job.STATISTICS:
            return (
                lambda q, k, _: ah.head_stats(q, k, targets=targets, causal=True),
                lambda q, k, _: blockwise_statistics(q, k, targets, causal=True),
            )
        return partial(ah.attention, causal=True, softcap=call.softcap), partial(
            scaled_dot_product_attention,
            is_causal=call.job is not Job.DECODING,  # torch would put a lone query at the first key
            enable_gqa=call.heads != call.kv_heads,
        )
