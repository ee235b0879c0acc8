"""The reference and the accuracy rule are what everything else is held to, so they come first."""

import math

import pytest
import torch

from attnhead_ext import reference
from attnhead_ext._accuracy import measure_errors


def attend_in_lists(q, k, v, sees):
    out = []
    for i, query in enumerate(q):
        scores = {
            j: sum(a * b for a, b in zip(query, key, strict=True)) / math.sqrt(len(query))
            for j, key in enumerate(k)
            if sees(i, j)
        }
        total = sum(map(math.exp, scores.values()))
        out.append(
            [
                sum(math.exp(s) / total * v[j][d] for j, s in scores.items())
                for d in range(len(v[0]))
            ]
        )
    return torch.tensor(out, dtype=torch.float64)


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
def test_reference_matches_the_formula_written_with_loops(queries, keys):
    q, k, v = (torch.randn(s).double() for s in ((4, queries, 6), (2, keys, 6), (2, keys, 3)))
    mask = torch.rand(queries, keys) < 0.7
    out = reference.attention(q, k, v, mask, causal=True)
    for head in range(4):
        lists = q[head].tolist(), k[head // 2].tolist(), v[head // 2].tolist()
        expected = attend_in_lists(*lists, lambda i, j: mask[i, j] and j <= i + keys - queries)
        torch.testing.assert_close(out[head], expected)


def _with_wrong_gradient(x):
    return x.sin() + 1e-4 * (x - x.detach())


@pytest.mark.parametrize(
    ("function", "verdicts"),
    [
        (torch.sin, [True, True]),
        (lambda x: x.sin() + 1e-4, [False, True]),
        (_with_wrong_gradient, [True, False]),
        (lambda x: x.sin().index_fill(0, torch.tensor(3), math.nan), [False, False]),
        (lambda x: x.sin().double(), [False, True]),
    ],
    ids=["right", "wrong value", "wrong gradient", "one NaN", "wrong dtype"],
)
def test_the_accuracy_rule_rejects_what_it_should(function, verdicts):
    errors = measure_errors(function, torch.sin, [torch.randn(50)], torch.ones(50))
    assert [error.passed for error in errors] == verdicts
