"""What head_stats and attention_pattern refuse, and where they can be called."""

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah

Q = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (ah.head_stats, {"stats": ["mass"]}, ValueError, "stats has 'mass', and may have entropy"),
        (ah.head_stats, {"stats": ["target_mass"]}, ValueError, "needs targets"),
        (ah.head_stats, {"targets": torch.zeros(5)}, TypeError, "targets has dtype"),
        (ah.head_stats, {"targets": torch.zeros(6).int()}, ValueError, r"targets has shape \[6\]"),
        (ah.head_stats, {"dropout_p": 0.1}, ValueError, "before dropout"),
        (ah.head_stats, {"casual": True}, TypeError, "casual is no option"),
        (ah.head_stats, {"kv_lengths": torch.tensor([9, 1])}, ValueError, "kv_lengths holds 9"),
        (
            ah.attention_pattern,
            {"kv_lengths": torch.tensor([9, 1])},
            ValueError,
            "kv_lengths holds",
        ),
        (ah.attention_pattern, {"heads": [4]}, ValueError, "heads has 4, but there are only 4"),
        (ah.attention_pattern, {"rows": [-6]}, ValueError, "rows has -6"),
        (ah.attention_pattern, {"heads": 1}, TypeError, "list of integers"),
        (ah.attention_pattern, {"rows": [True]}, TypeError, "list of integers"),
    ],
)
def test_bad_arguments(function, options, error, message):
    with pytest.raises(error, match=message):
        function(Q, Q, **options)


def test_a_pattern_too_large_is_refused_but_a_few_rows_of_it_are_not():
    q = torch.zeros(1, 1, 1, 4).expand(1, 32, 2**20, 4)
    with pytest.raises(MemoryError, match=r"\[1, 32, 1048576, 1048576\] needs 131,072.0 GiB"):
        ah.attention_pattern(q, q)
    rows = ah.attention_pattern(q, q, heads=[7], rows=[3], causal=True, dropout_p=1e-9)
    assert rows[0, 0, 0, :5].tolist() == [0.25] * 4 + [0]


def test_one_head_in_two_dimensions():
    q = torch.randn(5, 8)
    assert_close(ah.head_stats(q, q).key_mass, ah.attention_pattern(q, q).sum(0))


@pytest.mark.parametrize("function", [ah.head_stats, ah.attention_pattern])
def test_compiled_mapped_and_on_meta_tensors(function):
    def call(q):
        found = function(q, q, causal=True)
        return found[:4] if isinstance(found, tuple) else (found,)

    q = torch.randn(2, 4, 5, 8, requires_grad=True)
    assert_close(torch.compile(call, backend="aot_eager", fullgraph=True)(q), call(q))
    assert_close(torch.vmap(call)(q), call(q))
    assert [x.shape for x in call(q.to("meta"))] == [x.shape for x in call(q)]
