"""A picture of one head's pattern."""

import warnings
from pathlib import Path
from typing import Any

from attnhead_ext.viewer._reading import Reading
from attnhead_ext.viewer._sides import Side

_MOST_CELLS, _MOST_LABELS = 256, 64  # along each side


def draw(reading: Reading, name: str, title: str, file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    layer, _ = reading.locate(name)
    queries, keys = reading.sides[layer.query_side], reading.sides[layer.key_side]
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(7.6, 7), dpi=120, layout="constrained")
        axes = figure.subplots()
        axes.set_title(title)
        drawer = _draw_pattern if keys.grid == (0, 0) else _draw_on_image
        image, meaning = drawer(axes, reading, name, queries, keys)
        figure.colorbar(image, label=meaning, shrink=0.6)
        figure.savefig(file)


def _draw_pattern(
    axes: Any, reading: Reading, name: str, queries: Side, keys: Side
) -> tuple[Any, str]:
    counts = len(queries.labels), len(keys.labels)
    pool = -(-max(counts) // _MOST_CELLS)
    cells = reading.cells(name, range(counts[0]), range(counts[1]), pool).cpu()
    bottom, right = (size * pool - 0.5 for size in cells.shape)
    image = axes.imshow(cells.numpy(), cmap="Blues", vmin=0, extent=(-0.5, right, bottom, -0.5))
    axes.set(xlabel="key", ylabel="query")
    if max(counts) <= _MOST_LABELS:
        size = min(10, 400 / max(counts))
        axes.set_yticks(range(counts[0]), [*map(_printable, queries.labels)], fontsize=size)
        axes.set_xticks(
            range(counts[1]), [*map(_printable, keys.labels)], fontsize=size, rotation=90
        )
    return image, "weight" if pool == 1 else f"weight on {pool} keys, as the mean of {pool} queries"


def _draw_on_image(
    axes: Any, reading: Reading, name: str, queries: Side, keys: Side
) -> tuple[Any, str]:
    """Where the first token looks."""
    assert keys.image is not None
    weights = reading.row(name, 0)[len(keys.added) :].view(keys.grid).cpu()
    extent = (0, keys.grid[1], keys.grid[0], 0)
    axes.imshow(keys.image.numpy(), extent=extent)
    axes.set(xticks=[], yticks=[])
    image = axes.imshow(weights.numpy(), cmap="inferno", vmin=0, alpha=0.6, extent=extent)
    return image, f"weight from {queries.labels[0]}"


def _printable(label: str) -> str:
    """A token with no label goes on with the character of the one before."""
    return ((label.strip() if label.strip() else repr(label)) if label else "…").replace("\n", " ")[
        :20
    ]
