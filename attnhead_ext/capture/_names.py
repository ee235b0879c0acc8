"""The names of heads."""

import re
from collections.abc import Iterable, Sequence

from attnhead_ext.capture._layer import Layer

Names = str | Iterable[str]


def parse_name(name: str) -> tuple[int, int]:
    if not isinstance(name, str):
        raise TypeError(f'a head\'s name is {name!r}, and must be a string such as "5.10"')
    match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", name)
    if match is None:
        raise ValueError(f'{name!r} is no head\'s name, which is "layer.head", such as "5.10"')
    return int(match[1]), int(match[2])


def names_of(layers: Sequence[Layer]) -> list[str]:
    return [f"{index}.{head}" for index, layer in enumerate(layers) for head in layer.heads]


def locate(layers: Sequence[Layer], name: str) -> tuple[int, int]:
    """Its layer, and its place among the heads that the layer has left."""
    index, head = parse_name(name)
    if index >= len(layers):
        raise ValueError(f"there is no head {name}: layers go from 0 to {len(layers) - 1}")
    layer = layers[index]
    if head >= layer.built:
        raise ValueError(f"there is no head {name}: heads go from 0 to {layer.built - 1}")
    if head not in layer.heads:
        raise ValueError(f"there is no head {name}: it was pruned")
    return index, layer.heads.index(head)


def by_layer(layers: Sequence[Layer], names: Names) -> dict[int, list[int]]:
    """The places of these heads, each once."""
    chosen: dict[int, list[int]] = {}
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for index, place in sorted({locate(layers, name) for name in listed}):
        chosen.setdefault(index, []).append(place)
    return chosen
