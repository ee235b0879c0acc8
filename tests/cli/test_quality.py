"""Intervals and verdicts, against known figures and against repeated samples."""

import pytest
import torch

from attnhead_ext.cli._quality import Quality


def accuracy(right, size):
    return Quality((torch.arange(size) < right).double(), torch.ones(size), is_accuracy=True)


def test_wilsons_interval():
    assert accuracy(90, 100).interval() == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert accuracy(10, 10).interval() == pytest.approx((0.7225, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("right", "verdict"),
    [(110, "within noise of"), (105, "within noise of"), (104, "worse than"), (116, "better than")],
)
def test_six_examples_are_the_fewest_that_tell(right, verdict):
    assert accuracy(right, 128).against(accuracy(110, 128)) == verdict


def test_a_perplexitys_interval_holds_the_truth_19_times_in_20():
    def sample():
        counts = torch.randint(5, 200, (100,)).double()
        return Quality(counts * (3 + torch.randn(100) / 2), counts, is_accuracy=False)

    pairs, truth = [(sample(), sample()) for _ in range(500)], torch.e**3
    assert 460 < sum(x.interval()[0] < truth < x.interval()[1] for x, _ in pairs) < 490
    first = pairs[0][0]
    assert first.against(first._replace(sums=first.sums * 1.01)) == "better than"
