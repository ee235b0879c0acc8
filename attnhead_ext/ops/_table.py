"""The CUDA kernels, fastest first. A call goes to the first one that takes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

import torch

from attnhead_ext.ops import _decode, _families, _fused
from attnhead_ext.ops._backend import Backend
from attnhead_ext.ops._problem import Problem


class Job(Enum):
    INFERENCE = "forward with no gradient"
    TRAINING = "forward before backward"
    BACKWARD = "backward"
    STATISTICS = "statistics"
    KEY_MASS = "statistics with key_mass"


# Says why a kernel does not take a call, or returns None. Backward reads what forward saved in
# that kernel's own units, so for those two jobs nothing but shapes and dtypes may decide.
Need = Callable[[Backend, Problem, Job], str | None]


@dataclass(frozen=True)
class Kernel:
    name: str
    family: str
    jobs: Sequence[Job]
    needs: Sequence[Need] = ()

    def refusal(self, backend: Backend, problem: Problem, job: Job) -> str | None:
        if self.family in backend.passed_over:
            return backend.passed_over[self.family]
        return next(filter(None, (need(backend, problem, job) for need in self.needs)), None)


def _few_queries(backend: Backend, problem: Problem, job: Job) -> str | None:
    return None if _decode.fits(problem) else "it takes up to 8 queries, without dropout or packing"


def _tensor_core_inputs(backend: Backend, problem: Problem, job: Job) -> str | None:
    assert backend.cuda is not None
    if problem.q.element_size() != 2:
        return "it takes float16 and bfloat16"
    if max(problem.q.shape[-1], problem.v.shape[-1]) > backend.cuda.max_fused_dim:
        return f"it takes head dims up to {backend.cuda.max_fused_dim}"
    return None


def _is_cache(problem: Problem, job: Job) -> bool:
    return job is Job.INFERENCE and (problem.kv_lengths is not None or _decode.fits(problem))


def _cache_in_chunks(backend: Backend, problem: Problem, job: Job) -> str | None:
    if _is_cache(problem, job) and not all(map(_fused.is_chunked, (problem.k, problem.v))):
        return "it would have to copy the cache, whose rows are not whole, aligned 16-byte chunks"
    return None


def _tma_inputs(backend: Backend, problem: Problem, job: Job) -> str | None:
    if 0 in (*problem.k.shape[-2:], problem.v.shape[-1]):
        return "TMA cannot address a tensor with no tokens or no dims"
    if _is_cache(problem, job) and not all(map(_fused.suits_tma, (problem.k, problem.v))):
        return "it would have to copy the cache, whose strides TMA cannot follow"
    return None


def _any_order(backend: Backend, problem: Problem, job: Job) -> str | None:
    if job in (Job.BACKWARD, Job.KEY_MASS) and torch.are_deterministic_algorithms_enabled():
        return "its blocks add to the result in any order, and deterministic algorithms are on"
    return None


_ATTENTION = (Job.INFERENCE, Job.TRAINING, Job.BACKWARD)
_STATISTICS = (Job.STATISTICS, Job.KEY_MASS)
_FUSED = (_tensor_core_inputs, _cache_in_chunks, _any_order)

# Decoding sums scores in another order than backward, which needs them bit for bit.
SM80_DECODE = Kernel("sm80 decode", _families.SM80_DECODE, [Job.INFERENCE], (_few_queries, *_FUSED))
SM90_FUSED = Kernel("sm90 fused", _families.SM90_FUSED, _ATTENTION, (*_FUSED, _tma_inputs))
SM80_FUSED = Kernel("sm80 fused", _families.SM80_FUSED, _ATTENTION, _FUSED)
SM80_STATISTICS = Kernel("sm80 statistics", _families.SM80_STATISTICS, _STATISTICS, _FUSED)
BLOCKWISE_DECODE = Kernel("blockwise decode", _families.BLOCKWISE, [Job.INFERENCE], [_few_queries])
BLOCKWISE = Kernel("blockwise", _families.BLOCKWISE, (*_ATTENTION, *_STATISTICS))
_KERNELS = (SM80_DECODE, SM90_FUSED, SM80_FUSED, SM80_STATISTICS, BLOCKWISE_DECODE, BLOCKWISE)


def choose(backend: Backend, problem: Problem, job: Job) -> Kernel:
    refusals = []
    for kernel in _KERNELS:
        if job in kernel.jobs:
            if (refusal := kernel.refusal(backend, problem, job)) is None:
                return kernel
            refusals.append(f"{kernel.name}: {refusal}")
    raise RuntimeError("\n  ".join([f"no kernel may run this call's {job.value}", *refusals]))


def require_stages(backend: Backend) -> None:
    """No other kernels can take their place."""
    if _families.STAGES in backend.passed_over:
        reason = backend.passed_over[_families.STAGES]
        raise RuntimeError(f"this call needs the kernel family {_families.STAGES!r}, but {reason}")
