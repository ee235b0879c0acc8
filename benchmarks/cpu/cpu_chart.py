"""The sweep as a picture."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from cpu_sweep import Results, mean

_COLOURS = {"ours": "#1457a8", "SDPA": "#e0773b", "OpenVINO": "#8a949e", "ONNX Runtime": "#c4cad0"}


def draw(results: Results, file: Path) -> None:
    figure = Figure(figsize=(9, 4.4), dpi=110, layout="constrained")
    for axes, ((dtype, name), cases) in zip(
        figure.subplots(2, 2).flat, results.items(), strict=True
    ):
        rates = mean(list(cases.values()))
        sides = [side for side in _COLOURS if side in rates]
        labels = [{"ours": "attnhead_ext", "SDPA": "torch SDPA"}.get(side, side) for side in sides]
        bars = axes.barh(
            labels, [rates[side] / 1e9 for side in sides], color=[_COLOURS[side] for side in sides]
        )
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.axvline(peak := rates["peak"] / 1e9, color="black", linestyle=":")
        axes.text(peak, len(_COLOURS) - 0.6, f"peak {peak:.0f} ", ha="right", va="bottom")
        axes.set(
            title=f"{str(dtype).removeprefix('torch.')}, {name}",
            xlim=(0, 1.03 * peak),
            xticks=[],
            ylim=(len(_COLOURS) - 0.5, -0.5),
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    threads = torch.get_num_threads()
    figure.supxlabel(f"GFLOP/s on {threads} CPU threads, 512 to 4,001 tokens", fontsize=10)
    figure.savefig(file)
