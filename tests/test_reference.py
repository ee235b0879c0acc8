"""The reference and the accuracy rule are what everything else is held to, so they come first."""

import math
from functools import partial

import pytest
import torch

from attnhead_ext import attention, reference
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


def _with_gradient_times(factor, x):
    return x.detach() + factor * (x - x.detach())


PLANTED = {
    "8% too large": lambda attend, q, k, v: attend(q, k, v) * 1.08,
    "3% too small": lambda attend, q, k, v: attend(q, k, v) * 0.97,
    "zeros": lambda attend, q, k, v: attend(q, k, v) * 0,
    "a tile of keys left out": lambda attend, q, k, v: attend(q, k[:, 64:], v[:, 64:]),
    "one row wrong": lambda attend, q, k, v: attend(q.index_fill(1, torch.tensor(5), 0), k, v),
    "dq 8% too large": lambda attend, q, k, v: attend(_with_gradient_times(1.08, q), k, v),
    "no dk": lambda attend, q, k, v: attend(q, _with_gradient_times(0, k), v),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size_of_v", [1, 1e-4])
@pytest.mark.parametrize("fault", [None, *PLANTED])
def test_the_accuracy_rule_sees_faults_in_small_outputs(dtype, size_of_v, fault):
    q, (k, v) = torch.randn(1, 64, 64).to(dtype), torch.randn(2, 1, 3000, 64).to(dtype)
    ours = attention if fault is None else partial(PLANTED[fault], attention)
    errors = measure_errors(ours, reference.attention, [q, k, v * size_of_v], torch.randn_like(q))
    assert all(error.passed for error in errors) == (fault is None)


def test_the_accuracy_rule_sees_a_fault_that_only_the_root_mean_square_shows():
    """As with a causal limit, one row is far larger than the others, and those are 8% off."""
    x = torch.cat([torch.full([1], 20.0), torch.ones(5000)]).bfloat16()
    (error, _) = measure_errors(lambda x: x.where(x > 2, x * 1.08), torch.clone, [x], x)
    assert error.found.largest <= error.allowed.largest
    assert not error.passed
