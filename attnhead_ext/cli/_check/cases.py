"""The calls that each family of kernels is checked on. Together they launch every kernel."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnhead_ext as ah
from attnhead_ext import _accuracy, spec
from attnhead_ext._accuracy import Error
from attnhead_ext._unfused import staged_attention
from attnhead_ext.cli._check import launches, paging
from attnhead_ext.kernels import families


class Size(NamedTuple):
    """Every length spans several tiles, and ends inside one."""

    batch: int
    kv_heads: int
    queries: int
    keys: int
    cached_keys: int  # when decoding, which splits only a long cache


FULL = Size(2, 16, 330, 600, 4100)  # more tiles than an H100 has multiprocessors
SMALL = Size(1, 1, 136, 176, 528)  # for compute-sanitizer and the emulator


class Job(Enum):
    TRAINING = "forward and backward"
    DECODING = "decoding"
    STATISTICS = "statistics"
    STAGES = "three stages"


class Options(Enum):
    """Every call is causal too. Past `kv_lengths`, K and V hold NaN."""

    NONE = "causal"
    CACHE = "kv_lengths"
    BIAS = "a float mask"
    SPARSE = "a sparse mask"
    PACKED = "packed"
    ALL = "every option"


class Storage(Enum):
    DENSE = "dense"
    PAGES = "pages"
    INT8_PAGES = "int8 pages"


class Errors(NamedTuple):
    forward: list[Error]
    backward: list[Error]

    @property
    def passed(self) -> bool:
        return all(error.passed for error in self.forward + self.backward)


@dataclass(frozen=True)
class Case:
    job: Job
    dtype: torch.dtype
    dim: int
    options: Options = Options.NONE
    column_major: bool = False
    group: int = 2  # the heads that share a KV head
    launch: launches.Launch = launches.at_once
    storage: Storage = Storage.DENSE

    def __str__(self) -> str:
        parts = [self.job.value, dtype_name(self.dtype), f"head dim {self.dim}", self.options.value]
        parts += [self.storage.value] * (self.storage is not Storage.DENSE)
        parts += ["column-major"] * self.column_major
        parts += [self.launch.__name__.replace("_", " ")] * (self.launch is not launches.at_once)
        return ", ".join(parts)

    def run(self, device: torch.device, size: Size) -> Callable[[], Errors]:
        """Runs our kernels. What it returns runs the reference, and compares."""
        torch.manual_seed(0)
        inputs, grad, options = self._arguments(device, size)
        ours, exact = self._functions(options)
        if self.job is Job.STATISTICS:
            options["targets"] = torch.arange(size.queries, device=device)
            ours = partial(_statistics, **options)
        elif self.job is Job.DECODING:
            ours = torch.no_grad()(ours)
        else:
            ours = partial(_with_gradients, ours, grad)
        found = self.launch(ours, inputs, options.get("kv_lengths"))
        torch.get_device_module(device).synchronize(device)

        def compare() -> Errors:
            if self.job is Job.STATISTICS:
                q, k, _ = inputs
                stats = spec.stats_from(dict(zip(spec.STATISTICS, found, strict=True)))
                errors = _accuracy.statistics_errors(q, k, found=stats, **options)
                return Errors(list(errors.values()), [])
            if self.job is Job.DECODING:
                return Errors(_accuracy.inference_errors(found, exact, inputs), [])
            of_out, *of_gradients = _accuracy.training_errors(found, exact, inputs, grad)
            return Errors([of_out], of_gradients)

        return compare

    def _arguments(
        self, device: torch.device, size: Size
    ) -> tuple[list[Tensor], Tensor, dict[str, Any]]:
        """The inputs that get gradients, the output's gradient, and the other arguments."""
        batch, kv_heads, queries, keys, cached_keys = size
        heads = self.group * kv_heads
        if self.job is Job.DECODING:
            queries, keys = 3, cached_keys
        if self.options is Options.PACKED:
            batch, queries = 1, keys

        def random(heads: int, tokens: int) -> Tensor:
            """Tokens lie before heads in memory, as a model's projections leave them."""
            x = torch.randn(batch, tokens, heads, self.dim).to(device, self.dtype).transpose(1, 2)
            return x.mT.contiguous().mT if self.column_major else x

        q, grad = random(heads, queries), random(heads, queries)
        k, v = random(kv_heads, keys), random(kv_heads, keys)
        if self.storage is Storage.INT8_PAGES:
            k, v = paging.exact_in_int8(k), paging.exact_in_int8(v)
        inputs, options = [q, k, v], dict[str, Any](causal=True)
        if self.options is Options.BIAS:
            inputs.append(torch.randn(heads, queries, keys).to(q))
        if self.options is Options.PACKED:  # one sequence is empty, and one has a single token
            options["offsets"] = torch.tensor([0, 0, keys - 41, keys - 40, keys], device=device)
        if self.options is Options.ALL and self.storage is Storage.DENSE:
            options["mask"] = (torch.rand(queries, keys) < 0.7).to(device)
        if self.options is Options.ALL and self.job is not Job.STAGES:
            per_head = torch.linspace(0.1, 0.02, heads, device=device)
            options |= {"window": (100, 0), "keep_first": 3, "softcap": 5.0}
            options |= {"alibi_slopes": per_head, "sinks": per_head}
            options |= {"dropout_p": 0.1} if self.job is Job.TRAINING else {}
        if self.options in (Options.CACHE, Options.ALL) and self.job is not Job.STAGES:
            lengths = [keys // (entry + 1) - 5 for entry in range(batch)]
            options["kv_lengths"] = torch.tensor(lengths, device=device)
            for entry, length in enumerate(lengths):
                k[entry, :, length:] = v[entry, :, length:] = torch.nan
        return inputs, grad, options

    def _functions(self, options: dict[str, Any]) -> list[_accuracy.Function]:
        """Ours and the reference."""
        pair: tuple[_accuracy.Function, ...] = (ah.attention, ah.reference.attention)
        if self.job is Job.STAGES:
            pair = (staged_attention, ah.reference.attention)
        if self.options is Options.SPARSE:
            pair = (_with_sparse_mask, _with_its_dense_form)
        if self.options is Options.PACKED:
            pair = (_packed, _masked_by_sequence)
        if self.storage is not Storage.DENSE:
            in_pages = partial(paging.attention_in_pages, int8=self.storage is Storage.INT8_PAGES)
            pair = (in_pages, ah.reference.attention)
        functions: list[_accuracy.Function] = [partial(f, **options) for f in pair]
        return list(map(_accuracy.seeded, functions)) if "dropout_p" in options else functions


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _with_gradients(attend: _accuracy.Function, grad: Tensor, *inputs: Tensor) -> tuple[Any, ...]:
    return tuple(_accuracy.value_and_gradients(attend, inputs, grad))


def _statistics(q: Tensor, k: Tensor, _v: Tensor, **options: Any) -> tuple[Any, ...]:
    stats = ah.head_stats(q, k, stats=spec.STATISTICS, **options)
    return tuple(spec.stats_by_name(stats).values())


def _packed(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool) -> Tensor:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out: Tensor = ah.attention_packed(q, k, v, offsets, offsets, causal=causal)
    return out.transpose(0, 1)[None]


def _masked_by_sequence(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, causal: bool) -> Tensor:
    sequence = torch.searchsorted(offsets, torch.arange(q.shape[-2], device=q.device), right=True)
    out: Tensor = ah.reference.attention(q, k, v, sequence[:, None] == sequence, causal=causal)
    return out


def _in_stripes(_b: object, _h: object, i: Tensor, j: Tensor) -> Tensor:
    """Some tiles are hidden, some shown, and some both."""
    return (j < 70) | (j > 140) & ((i + j) % 3 == 0)


def _with_sparse_mask(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    mask = ah.sparse_mask(_in_stripes, q.shape[-2], k.shape[-2], device=q.device)
    return ah.attention(q, k, v, mask, causal=causal)


def _with_its_dense_form(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    i, j = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    out: Tensor = ah.reference.attention(q, k, v, _in_stripes(0, 0, i[:, None], j), causal=causal)
    return out


_HALF_DTYPES = (torch.float16, torch.bfloat16)
_DTYPES = (*_HALF_DTYPES, torch.float32, torch.float64)
_TENSOR_CORE_JOBS = {
    families.SM90_FUSED: Job.TRAINING,
    families.SM80_FUSED: Job.TRAINING,
    families.SM80_DECODE: Job.DECODING,
    families.SM80_STATISTICS: Job.STATISTICS,
}


def cases_of(family: str) -> Iterator[Case]:
    """Graphs come last: a capture that goes wrong leaves the process unable to run more."""
    dtype, dim = torch.bfloat16, 64
    if family in _TENSOR_CORE_JOBS:
        jobs = [_TENSOR_CORE_JOBS[family]]
        # The kernels are built for head dims of 64, 128 and 256, with and without the options.
        # At 8, a row is shorter than a TMA box, and at 136 a box lies wholly past it.
        dims: dict[torch.dtype, tuple[int, ...]]
        dims = {torch.float16: (8, 128, 200), torch.bfloat16: (56, 128, 136)}
        dims |= {} if family == families.SM90_FUSED else {torch.float32: (60, 128)}
        for own, options in itertools.product(dims, (Options.NONE, Options.ALL)):
            # Backward stores dK and dV in another way when it splits a group over blocks.
            group = 1 if (jobs[0], own) == (Job.TRAINING, torch.float16) else 2
            yield from (Case(jobs[0], own, own_dim, options, group=group) for own_dim in dims[own])
    else:
        dtype, dim = torch.float32, 40
        jobs = [Job.TRAINING, Job.DECODING, Job.STATISTICS]
        jobs = [Job.STAGES] if family == families.STAGES else jobs
        for job, own in itertools.product(jobs, _DTYPES):
            yield Case(job, own, 264 if job is Job.TRAINING else dim)
            yield Case(job, own, dim + 1, Options.ALL, column_major=True)
    if Job.DECODING in jobs:
        yield from _paged_cases(on_tensor_cores=family in _TENSOR_CORE_JOBS)
    yield from (
        Case(job, dtype, dim, Options.SPARSE) for job in jobs if job in (Job.TRAINING, Job.DECODING)
    )
    if Job.TRAINING in jobs:
        yield Case(Job.TRAINING, dtype, dim, Options.BIAS)
        yield Case(Job.TRAINING, dtype, dim, Options.PACKED)
        yield Case(Job.TRAINING, dtype, dim, launch=launches.in_deterministic_mode)
    for launch, job in itertools.product((launches.on_a_side_stream, launches.in_a_graph), jobs):
        options = Options.NONE if job is Job.STAGES else Options.CACHE
        yield Case(job, dtype, dim, options, launch=launch)
        if job is Job.DECODING:
            yield Case(job, dtype, dim, options, launch=launch, storage=Storage.PAGES)


def _paged_cases(on_tensor_cores: bool) -> Iterator[Case]:
    shapes = [(dtype, 41) for dtype in _DTYPES]
    if on_tensor_cores:
        shapes = [*itertools.product(_HALF_DTYPES, (48, 128, 208))]
        shapes += [(torch.float32, 48), (torch.float32, 128)]
    for dtype, dim in shapes:
        yield Case(Job.DECODING, dtype, dim, Options.CACHE, storage=Storage.PAGES)
        yield Case(Job.DECODING, dtype, dim, Options.ALL, storage=Storage.INT8_PAGES)
