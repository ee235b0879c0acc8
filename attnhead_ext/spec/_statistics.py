"""The statistics of a pattern that can be asked for."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class HeadStats(NamedTuple):
    """Each is [..., heads, queries], but key_mass is [..., heads, keys]. None if not asked for."""

    entropy: Tensor | None  # in nats
    max_logit: Tensor | None
    argmax: Tensor | None  # the first key with that logit, or -1 if the query sees none
    key_mass: Tensor | None  # the pattern's column sums
    target_mass: Tensor | None  # the weight on each query's target key


def wanted_statistics(stats: Iterable[str] | None, has_targets: bool) -> list[str]:
    if stats is None:
        return [name for name in HeadStats._fields if name != "target_mass" or has_targets]
    names = [stats] if isinstance(stats, str) else list(stats)
    for name in names:
        if name not in HeadStats._fields:
            raise ValueError(f"stats has {name!r}, and may have {', '.join(HeadStats._fields)}")
    if "target_mass" in names and not has_targets:
        raise ValueError("stats has 'target_mass', which needs targets")
    return names
