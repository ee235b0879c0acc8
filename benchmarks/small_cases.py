"""Checks one family of CUDA kernels on small, ragged inputs. Small enough for compute-sanitizer."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import Function, measure_errors
from attnhead_ext._unfused import staged_attention

FAMILIES = ("fused", "staged", "blockwise")
HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Case:
    attend: Function
    dtype: torch.dtype
    dim: int
    masked: bool = False
    column_major: bool = False

    def check(self, device: str) -> None:
        """Two heads that share K and V. Both lengths span several tiles, and end inside one."""
        shapes = ((2, 136), (1, 176), (1, 176), (2, 136))
        tensors = [torch.randn(*shape, self.dim).to(device, self.dtype) for shape in shapes]
        *inputs, grad = (x.mT.contiguous().mT if self.column_major else x for x in tensors)
        mask = torch.rand(136, 176, device=device) < 0.7 if self.masked else None
        ours, exact = (
            partial(attend, mask=mask, causal=True)
            for attend in (self.attend, ah.reference.attention)
        )
        errors = measure_errors(ours, exact, inputs, grad)
        if not all(error.passed for error in errors):
            raise SystemExit(f"wrong result for {self}: {errors}")


def cases(family: str) -> Iterator[Case]:
    """Together, the families launch every kernel."""
    if family == "fused":
        for dtype, dim, masked in itertools.product(HALF_DTYPES, (56, 128, 200), (False, True)):
            yield Case(ah.attention, dtype, dim, masked)
        return
    attend, dim = (staged_attention, 40) if family == "staged" else (ah.attention, 264)
    for dtype in (*HALF_DTYPES, torch.float32, torch.float64):
        yield Case(attend, dtype, dim)
        yield Case(attend, dtype, dim + 1, masked=True, column_major=True)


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
