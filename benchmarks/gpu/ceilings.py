"""Measures what torch's own copy and bfloat16 matrix product reach on this device."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
from attnhead_ext._timing import time_interleaved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    device = torch.device(parser.parse_args().device)
    side = 8192 if device.type == "cuda" else 512
    # Random data: zeros draw less power, so the clock would stay higher than in real work.
    left, right, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, 2**28, device=device)  # 1 GiB each, far more than any cache
    copy, product = time_interleaved(
        [partial(target.copy_, source), partial(torch.mm, left, right, out=out)], device, seconds=2
    )
    print(
        f"copy {2 * source.nbytes / copy / 1e9:,.0f} GB/s read and written;",
        f"product {2 * side**3 / product / 1e9:,.0f} GFLOP/s",
    )


if __name__ == "__main__":
    main()
