"""index_mask against the dense mask that it stands for."""

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah


def dense(indices, keys):
    return (indices[..., None] == torch.arange(keys)).any(3)


@pytest.mark.parametrize(
    ("shape", "keys"),
    [((2, 3, 70, 9), 100), ((1, 1, 130, 400), 33), ((2, 1, 1, 5), 900), ((1, 3, 5, 0), 7)],
)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_each_query_sees_the_keys_that_it_lists(shape, keys, dtype, monkeypatch):
    monkeypatch.setattr("attnhead_ext.functional._index_mask._PAIRS_PER_PIECE", 1)
    torch.manual_seed(0)
    indices = torch.randint(-1, keys, shape, dtype=dtype)
    indices[:, :, 0] = -1
    given = [
        torch.randn(2, 3, n, 8, dtype=torch.float64, requires_grad=True)
        for n in (shape[2], keys, keys)
    ]
    found = ah.attention(*given, ah.index_mask(indices, keys))
    expected = ah.reference.attention(*given, dense(indices, keys))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), given) for x in (found, expected)))


def test_only_tiles_that_are_partly_visible_take_bits():
    runs = torch.arange(64).expand(1, 1, 4096, 64)
    assert ah.index_mask(runs, 4096).nbytes == ah.index_mask(runs[..., :0], 4096).nbytes


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (torch.tensor([[[[5]]]]), "holds 5, and must be from -1 to 4"),
        (torch.tensor([[[[-2]]]]), "holds -2"),
        (torch.zeros(1, 1, 1, 1), "integers"),
        (torch.zeros(2, 3, dtype=torch.long), "batch, heads, queries, count"),
        ([[[[0]]]], "list"),
    ],
)
def test_bad_indices(indices, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ah.index_mask(indices, 5)
