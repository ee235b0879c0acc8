"""The statistics of a pattern that can be asked for."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from attnhead_ext.compat import stored


class HeadStats(NamedTuple):
    """Each is [..., heads, queries], but those of keys are [..., heads, keys].

    None if not asked for. It unpacks into five fields, and `key_max` is not among them.
    """

    entropy: Tensor | None  # in nats
    max_logit: Tensor | None
    argmax: Tensor | None  # the first key with that logit, or -1 if the query sees none
    key_mass: Tensor | None  # the pattern's column sums
    target_mass: Tensor | None  # the weight on each query's target key

    @property
    def key_max(self) -> Tensor | None:
        """The largest weight that each key gets."""
        return None


@stored
class HeadStatsWithKeyMax(HeadStats):
    key_max: Tensor | None = None
    # With this, torch would take it for a plain named tuple, and rebuild it from the five fields.
    _make = None  # type: ignore[assignment]

    def _replace(self, **changes: Any) -> Any:
        return stats_from(stats_by_name(self) | changes)

    def __repr__(self) -> str:
        return f"HeadStats({', '.join(f'{k}={x!r}' for k, x in stats_by_name(self).items())})"


STATISTICS = (*HeadStats._fields, "key_max")
KEY_STATISTICS = ("key_mass", "key_max")


def stats_from(found: Mapping[str, Tensor | None]) -> HeadStats:
    fields = [found.get(name) for name in HeadStats._fields]
    if found.get("key_max") is None:
        return HeadStats(*fields)
    stats = HeadStatsWithKeyMax(*fields)
    stats.key_max = found["key_max"]
    return stats


def stats_by_name(stats: HeadStats) -> dict[str, Tensor | None]:
    return {name: getattr(stats, name) for name in STATISTICS}


def map_stats(change: Callable[[Tensor], Tensor], stats: HeadStats) -> HeadStats:
    found = stats_by_name(stats)
    return stats_from({name: change(x) for name, x in found.items() if x is not None})


def wanted_statistics(stats: Iterable[str] | None, has_targets: bool) -> list[str]:
    if stats is None:
        return [name for name in HeadStats._fields if name != "target_mass" or has_targets]
    names = [stats] if isinstance(stats, str) else list(stats)
    for name in names:
        if name not in STATISTICS:
            raise ValueError(f"stats has {name!r}, and may have {', '.join(STATISTICS)}")
    if "target_mass" in names and not has_targets:
        raise ValueError("stats has 'target_mass', which needs targets")
    return names
