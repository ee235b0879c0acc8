"""Checks one family of CUDA kernels on small, ragged inputs. Small enough for compute-sanitizer."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import (
    Function,
    measure_errors,
    measure_inference_errors,
    seeded,
    statistics_errors,
)
from attnhead_ext._unfused import staged_attention
from attnhead_ext.ops import _backend

FAMILIES = ("fused", "staged", "blockwise", "hopper")
HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Case:
    attend: Function
    dtype: torch.dtype
    dim: int
    general: bool = False  # with a mask, and in `attention` every other option
    column_major: bool = False
    decoding: bool = False
    kernel: str = "sm80"

    def check(self, device: str) -> None:
        """Two heads that share K and V. Both lengths span several tiles, and end inside one."""
        queries, keys = (3, 528) if self.decoding else (136, 176)
        shapes = ((2, queries), (1, keys), (1, keys), (2, queries))
        tensors = [torch.randn(*shape, self.dim).to(device, self.dtype) for shape in shapes]
        *inputs, grad = (x.mT.contiguous().mT if self.column_major else x for x in tensors)
        options = self._options(queries, keys, device) if self.general else {}
        ours, exact = (
            seeded(partial(attend, causal=True, **options))
            for attend in (self.attend, ah.reference.attention)
        )
        with _backend.cuda_kernel(self.kernel):
            if self.decoding:
                errors = measure_inference_errors(ours, exact, inputs)
            else:
                errors = measure_errors(ours, exact, inputs, grad)
            if self.attend is ah.attention and self.kernel == "sm80" and not self.decoding:
                options.pop("dropout_p", None)
                targets = torch.arange(queries, device=device)
                q, k, _ = inputs
                errors += statistics_errors(q, k, targets, causal=True, **options).values()
        if not all(error.passed for error in errors):
            raise SystemExit(f"wrong result for {self}: {errors}")

    def _options(self, queries: int, keys: int, device: str) -> dict[str, Any]:
        mask = torch.rand(queries, keys, device=device) < 0.7
        if self.attend is staged_attention:
            return {"mask": mask}
        per_head = torch.tensor([0.1, 0.02], device=device)
        return {
            "mask": mask,
            "dropout_p": 0.0 if self.decoding else 0.1,
            "window": (100, 0),
            "keep_first": 3,
            "softcap": 5.0,
            "alibi_slopes": per_head,
            "sinks": per_head,
            "kv_lengths": torch.tensor(keys - 5, device=device),
        }


def cases(family: str) -> Iterator[Case]:
    """Together, the families launch every kernel."""
    if family in ("fused", "hopper"):
        kernel = "sm90" if family == "hopper" else "sm80"
        for dtype, dim in itertools.product(HALF_DTYPES, (56, 128, 200)):
            for general in (False, True):
                yield Case(ah.attention, dtype, dim, general, kernel=kernel)
            if family == "fused":
                yield Case(ah.attention, dtype, dim, general=dim != 128, decoding=True)
        return
    attend, dim = (staged_attention, 40) if family == "staged" else (ah.attention, 264)
    for dtype in (*HALF_DTYPES, torch.float32, torch.float64):
        yield Case(attend, dtype, dim)
        yield Case(attend, dtype, dim + 1, general=True, column_major=True)
    if family == "blockwise":
        yield Case(attend, torch.float32, 40, general=True, decoding=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    options = parser.parse_args()
    torch.manual_seed(0)
    chosen = list(cases(options.family))
    for case in chosen:
        case.check(options.device)
    print(f"{len(chosen)} cases match the reference")


if __name__ == "__main__":
    main()
