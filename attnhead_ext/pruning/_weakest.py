"""`Heads.weakest`"""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.capture import Attachment, built_kv_heads

Scores = dict[int, float]  # of one layer, by head


def weakest(attached: Attachment, table: Tensor, share: float, even: bool) -> list[str]:
    spec.require_tensor("table", table)
    spec.require_flag("even", even)
    share, layers = spec.checked_rate("share", share), attached.layers
    shape = [len(layers), max(layer.built for layer in layers)]
    if list(table.shape) != shape:
        raise ValueError(f"table has shape {list(table.shape)}, and must have this model's {shape}")
    rows = zip(table.tolist(), layers, strict=True)
    scores = [{head: row[head] for head in layer.heads} for row, layer in rows]
    ranked = [(x, at, head) for at, own in enumerate(scores) for head, x in own.items()]
    unranked = [f"{at}.{head}" for x, at, head in ranked if math.isnan(x)]
    count = _rounded_down(share, len(ranked))
    if unranked and (even or count > len(ranked) - len(unranked)):
        raise ValueError(f"table has no value for head {unranked[0]}, and {len(unranked) - 1} more")
    ranked = sorted(x for x in ranked if not math.isnan(x[0]))
    if not even:
        return [f"{at}.{head}" for _, at, head in ranked[:count]]
    chosen = _evenly(attached, scores, share)
    return [f"{at}.{head}" for _, at, head in ranked if head in chosen[at]]


def _rounded_down(share: float, count: int) -> int:
    return math.floor(round(share * count, 6))  # in floats, 0.29 * 100 is less than 29


def _evenly(attached: Attachment, scores: list[Scores], share: float) -> dict[int, set[int]]:
    """Layers of the same shape are left with the same number of groups, all of one size."""
    by_shape: dict[tuple[int, ...], dict[int, list[Scores]]] = {}
    for at, (own, site) in enumerate(zip(scores, attached.numbered_sites, strict=True)):
        if not site.layer.built:
            continue
        size = site.layer.built // built_kv_heads(site.module, site.layer)
        kv_heads, _ = spec.kv_heads_left(site.layer.heads, size)
        groups = [{x: own[x] for x in own if x // size == kv_head} for kv_head in kv_heads]
        by_shape.setdefault((site.layer.built, size), {})[at] = groups
    chosen: dict[int, set[int]] = {}
    for (_, size), layers in by_shape.items():
        counts = {sum(map(len, groups)) for groups in layers.values()}
        if len(counts) > 1:
            raise ValueError("even=True needs layers that have as many heads left as one another")
        count = counts.pop()
        fewest = count - _rounded_down(share, count)
        options = [  # what each layer keeps, for each way to leave so many groups of such a size
            {at: _strongest(groups, left, members) for at, groups in layers.items()}
            for left in range(count + 1)
            for members in range(1, size + 1)
            if left * members >= fewest
            and all(sum(len(x) >= members for x in own) >= left for own in layers.values())
        ]
        if not options:
            raise ValueError("even=True cannot leave equal groups with so few heads removed")
        best = min(options, key=lambda x: (sum(map(len, x.values())), -_total(x.values())))
        chosen |= {at: scores[at].keys() - kept.keys() for at, kept in best.items()}
    return chosen


def _strongest(groups: Sequence[Scores], kv_heads: int, members: int) -> Scores:
    thinned = [
        dict(sorted(group.items(), key=lambda x: -x[1])[:members])
        for group in groups
        if len(group) >= members
    ]
    best = sorted(thinned, key=lambda x: -_total([x]))[:kv_heads]
    return {head: score for group in best for head, score in group.items()}


def _total(parts: Iterable[Scores]) -> float:
    return sum(score for part in parts for score in part.values())
