"""A model's quality on a sample, and how much of that is the sample's noise."""

import math
from typing import NamedTuple

from torch import Tensor

_Z = 1.96  # standard deviations, for 95%


class Quality(NamedTuple):
    sums: Tensor  # for each example: whether it was right, or its summed cross-entropy
    counts: Tensor  # its labels
    is_accuracy: bool

    @property
    def value(self) -> float:
        return self._shown(self._mean)

    def __str__(self) -> str:
        return self.text(self.value)

    def text(self, value: float) -> str:
        return f"{value:.2%}" if self.is_accuracy else f"{value:,.2f}"

    def interval(self) -> tuple[float, float]:
        """Wilson's for an accuracy. For a perplexity, examples count as independent, not tokens."""
        size, middle = len(self.sums), self._mean
        if self.is_accuracy:
            pull = _Z**2 / size
            reach = math.sqrt(pull * middle * (1 - middle) + pull**2 / 4) / (1 + pull)
            middle = (middle + pull / 2) / (1 + pull)
        elif size > 1:
            spread = float((self.sums - middle * self.counts).norm() / self.counts.sum())
            reach = _Z * spread * math.sqrt(size / (size - 1))
        else:
            reach = math.inf
        return self._shown(middle - reach), self._shown(middle + reach)

    def against(self, other: "Quality") -> str:
        """From their differences on each example. For accuracy this is McNemar's test."""
        gains = (self.sums - other.sums) * (1 if self.is_accuracy else -1)
        if not gains.sum().abs() - gains.abs().max() > _Z * gains.norm():
            return "within noise of"
        return "better than" if gains.sum() > 0 else "worse than"

    @property
    def _mean(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    def _shown(self, mean: float) -> float:
        return mean if self.is_accuracy else float(self.sums.new_tensor(mean).exp())
