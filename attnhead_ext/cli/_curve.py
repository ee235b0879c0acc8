"""The plot of quality against the share of the heads that is removed."""

from collections.abc import Callable, Sequence
from pathlib import Path

from attnhead_ext.cli._quality import Quality
from attnhead_ext.cli._ranking import Ranking

_STEPS = 10


def plot_curve(
    ranking: Ranking,
    judge: Callable[[Sequence[str], str], Quality],
    heads: int,
    count: int,
    draws: int,
    measure: str,
    file: Path,
) -> None:
    """`judge` gives the quality without some heads. `count` of the `heads` were removed."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    counts = sorted({count, *(heads * step // _STEPS for step in range(_STEPS))})
    counts = sorted({len(ranking.by_importance(x)): x for x in counts}.values())
    shares = [len(ranking.by_importance(x)) / heads for x in counts]
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for seed in range(draws):
        values = [judge(ranking.at_random(x, seed), f"{x} random heads").value for x in counts]
        axes.plot(shares, values, color="0.7", label=None if seed else "at random")
    qualities = [judge(ranking.by_importance(x), f"the {x} weakest heads") for x in counts]
    axes.plot(shares, [x.value for x in qualities], "o-", label="by importance")
    low, high = zip(*(x.interval() for x in qualities), strict=True)
    axes.fill_between(shares, low, high, alpha=0.2, label="95% interval")
    axes.axvline(len(ranking.by_importance(count)) / heads, color="k", linestyle=":", label="saved")
    axes.set(xlabel="heads removed", ylabel=measure)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if qualities[0].is_accuracy:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.set_yscale("log")
    axes.legend()
    figure.savefig(file, dpi=120)
