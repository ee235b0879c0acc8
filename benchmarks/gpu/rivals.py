"""Times masks, learned biases, dropout, decoding and the stages against what torch offers."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention as sdpa

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for what the benchmarks share
import attnhead_ext as ah
from attnhead_ext._accuracy import Function, measure_inference_errors, seeded, value_and_gradients
from attnhead_ext._timing import time_interleaved
from attnhead_ext._unfused import staged_attention, unfused_attention
from command_line import Run, start


def contests(run: Run, tokens: int) -> Iterator[tuple[str, list[Tensor], dict[str, Function]]]:
    """A name, the inputs after q, k and v, and the functions. Ours is first."""
    mask = run.randn(tokens, tokens) > -1
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    blocks = flex.create_block_mask(
        lambda _b, _h, i, j: mask[i, j], None, None, tokens, tokens, run.device
    )

    def flex_with_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        out: Tensor = compiled(q, k, v, lambda score, _b, _h, i, j: score + bias[i, j])
        return out

    yield (
        "boolean mask",
        [],
        {
            "ours": partial(ah.attention, mask=mask),
            "SDPA": partial(sdpa, attn_mask=mask),
            "Flex": partial(compiled, block_mask=blocks),
        },
    )
    yield (
        "learned bias",
        [run.randn(tokens, tokens)],
        {"ours": ah.attention, "SDPA": sdpa, "Flex": flex_with_bias},
    )
    yield (
        "dropout 0.1",
        [],
        {"ours": partial(ah.attention, dropout_p=0.1), "SDPA": partial(sdpa, dropout_p=0.1)},
    )
    yield (
        "the three stages",
        [],
        {"ours": staged_attention, "unfused": partial(unfused_attention, causal=False)},
    )


def speedups(run: Run, calls: dict[str, Callable[[], object]]) -> str:
    ours, *others = time_interleaved(list(calls.values()), run.device, run.seconds)
    named = zip(list(calls)[1:], others, strict=True)
    return ", ".join(f"{time / ours:.2f}x {name}" for name, time in named)


def require_accurate(ours: Function, exact: Function, inputs: Sequence[Tensor]) -> None:
    errors = measure_inference_errors(ours, exact, inputs)
    if not all(error.passed for error in errors):
        raise SystemExit(f"wrong result: {errors}")


def decoding(run: Run) -> str:
    """One query for each of 32 heads, over a cache of 1 GiB in 8 KV heads."""
    batch = 2**30 // (2 * 8 * 16384 * 128 * run.dtype.itemsize)
    q, cache = run.randn(batch, 32, 1, 128), run.randn(2, batch, 8, 16384, 128)
    require_accurate(ah.attention, ah.reference.attention, [q[:1, :4], *cache[:, :1, :1]])
    target = torch.empty_like(cache)
    calls = [partial(ah.attention, q, *cache), partial(target.copy_, cache)]
    ours, copy = time_interleaved(calls, run.device, run.seconds)
    # A copy moves each byte twice.
    return f"{cache.nbytes / ours / 1e9:,.0f} GB/s, {copy / ours / 2:.0%} of the copy bandwidth"


def main() -> None:
    run, _ = start(argparse.ArgumentParser(description=__doc__))
    on_gpu = run.device.type == "cuda"
    shape = (4, 16, 4096, 128) if on_gpu else (1, 8, 1024, 128)
    *qkv, grad = (run.randn(*shape) for _ in range(4))
    for name, learned, functions in contests(run, shape[2]):
        inputs = qkv + learned
        ours = functions["ours"]
        exact = partial(ah.reference.attention, **getattr(ours, "keywords", {}))
        require_accurate(seeded(ours), seeded(exact), [x[:1, :1] for x in qkv] + learned)
        run.console.print(
            f"{name}, forward:",
            speedups(run, {n: partial(f, *inputs) for n, f in functions.items()}),
        )
        if not on_gpu:
            functions.pop("Flex", None)  # it has no backward there
        both = {n: partial(value_and_gradients, f, inputs, grad) for n, f in functions.items()}
        run.console.print(f"{name}, with backward:", speedups(run, dict(both)))
    run.console.print("decoding:", decoding(run))


if __name__ == "__main__":
    main()
