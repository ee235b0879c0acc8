"""Into how many splits a call's work is cut, so that a small batch still fills the processor."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from attnhead_ext.kernels._backend import Backend

_FEWEST_KEYS_PER_SPLIT = 256
_MOST_SPLITS = 256


def of_keys(backend: Backend, keys: int, tasks: int) -> int:
    """For `tasks` small tasks that each sum over all the keys."""
    filling = -(-backend.kernels.busy_tasks() // max(tasks, 1))
    return max(min(keys // _FEWEST_KEYS_PER_SPLIT, _MOST_SPLITS, filling), 1)


@lru_cache(maxsize=1024)
def of_group(group: int, tasks: int, multiprocessors: int, causal: bool) -> int:
    """For `tasks` tasks of fused backward that each have a whole group of heads.

    Causal tasks have every length from the longest down, so half of the longest on average.
    """

    def busy_share(splits: int) -> float:
        if causal:
            return min(1, tasks * splits / (2 * multiprocessors))
        return _share_of_equal_tasks(tasks * splits, multiprocessors)

    return _fewest_good((n for n in range(1, group + 1) if group % n == 0), busy_share)


@lru_cache(maxsize=1024)
def of_key_tiles(most: int, tasks: int, multiprocessors: int) -> int:
    """For `tasks` tasks of fused backward that each have all the keys."""
    choices = range(1, min(most, multiprocessors) + 1)
    return _fewest_good(choices, lambda n: _share_of_equal_tasks(tasks * n, multiprocessors))


def _share_of_equal_tasks(tasks: int, multiprocessors: int) -> float:
    return tasks / max(tasks + -tasks % multiprocessors, 1)


def _fewest_good(choices: Iterable[int], busy_share: Callable[[int], float]) -> int:
    """Each split costs memory and additions, so more of them must gain at least a tenth."""
    best = 1
    for splits in choices:
        if busy_share(splits) > 1.1 * busy_share(best):
            best = splits
    return best
