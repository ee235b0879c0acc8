"""Building sparse masks, and using them with the rest of torch."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
from machine import peak_memory
from mask_functions import MASKS, mask_functions, written_out


def as_read(mask):
    """What the fused kernel sees: with equal scores, each visible key has some weight."""
    q, keys = torch.zeros(*mask.shape[:3], 1), mask.shape[3]
    return ah.attention(q, torch.zeros(keys, 1), torch.eye(keys), mask) > 0


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    "sizes", [(2, 4, 400, 400), (1, 1, 65, 33), (2, 1, 1, 31), (1, 2, 0, 5), (1, 2, 5, 0)]
)
def test_it_is_its_function(name, sizes):
    function = mask_functions()[name]
    mask = ah.sparse_mask(function, *sizes[2:], batch=sizes[0], heads=sizes[1])
    assert torch.equal(as_read(mask), written_out(function, sizes))


def test_only_tiles_that_are_partly_visible_have_bits():
    table = 4 * (2048 // 64) * (2048 // 32)
    causal = ah.sparse_mask(lambda b, h, i, j: i >= j, 2048, 2048, batch=8, heads=8)
    assert causal.nbytes == table + 256 * (2 + 2048 // 32)
    strided = ah.sparse_mask(lambda b, h, i, j: j % 2 == 0, 2048, 2048)
    assert strided.nbytes == table + 256 * 2 + 2048**2 // 8


@pytest.mark.slow
def test_documents_over_65536_tokens():
    documents, found = torch.arange(65536) // 777, []

    def build():
        found.append(
            ah.sparse_mask(
                lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]), 65536, 65536
            )
        )

    assert peak_memory(build, torch.device("cpu")) < 512 * 2**20
    assert found[0].nbytes < 64 * 2**20
    q, k, v = torch.randn(3, 1, 65536, 8)
    last = (x[:, 65536 // 777 * 777 :] for x in (q, k, v))
    assert_close(
        ah.attention(q, k, v, found[0])[:, -(65536 % 777) :], ah.attention(*last, causal=True)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, h, i, j: i - j, "fn returned torch.int64, and must return torch.bool"),
        (lambda b, h, i, j: True, "returned a bool, and must return a scalar tensor"),
        (lambda b, h, i, j: torch.stack([i, j]) > 0, r"a tensor of shape \[2\]"),
        (lambda b, h, i, j: i >= j and j > 0, "reads the value of a tensor.*torch.where"),
        (torch.ones(3, 3), "fn is a Tensor, and must be a function"),
    ],
)
def test_a_wrong_function_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        ah.sparse_mask(function, 3, 3)


def test_a_mask_for_other_sizes_is_refused():
    q, function = torch.randn(2, 3, 10, 4), mask_functions()["tree"]
    for sizes, options in (
        ((10, 9), {}),
        ((1, 10), {}),
        ((10, 10), {"batch": 3}),
        ((10, 10), {"heads": 2}),
    ):
        with pytest.raises(
            ValueError, match=r"mask was made for .* the scores are \[2, 3, 10, 10\]"
        ):
            ah.attention(q, q, q, ah.sparse_mask(function, *sizes, **options))
    with pytest.raises(ValueError, match="the most that a sparse one can have"):
        ah.sparse_mask(lambda b, h, i, j: i > j, 2**24, 2**24)
    with pytest.raises(TypeError, match="is a SparseMask"):
        ah.masked_softmax(q @ q.mT, ah.sparse_mask(function, 10, 10))


def test_under_transforms_and_after_copying():
    function, q = mask_functions()["dilated"], torch.randn(3, 2, 2, 70, 4, dtype=torch.float64)
    sparse, dense = ah.sparse_mask(function, 70, 70, heads=2), written_out(function, (1, 2, 70, 70))

    def loss(q, mask):
        return ah.attention(q, q, q, mask).sin().sum()

    def curvature(q, mask):
        return torch.func.jvp(lambda x: torch.func.grad(loss)(x, mask), (q,), (q,))[1]

    torch.compiler.reset()
    for transformed in (
        loss,
        lambda q, mask: loss(q[0, 0], mask if mask is not dense else mask[0]),
        torch.vmap(torch.func.grad(loss), (0, None)),
        curvature,
        torch.compile(loss, backend="aot_eager", fullgraph=True),
    ):
        assert_close(transformed(q, sparse), transformed(q, dense))
    for same in (copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse)), sparse.to("cpu")):
        assert loss(q, same) == loss(q, sparse)


def test_an_attached_model_takes_it_as_the_dense_one():
    class Model(torch.nn.Module):
        def __init__(self, mask):
            super().__init__()
            self.mask = mask

        def forward(self, x):
            return ah.attention(x, x, x, self.mask)

    def function(b, h, i, j):
        return (i >= j) & (j < 60 + 9 * b)

    x, found = torch.randn(2, 2, 70, 4), []
    for mask in (ah.sparse_mask(function, 70, 70, batch=2), written_out(function, (2, 1, 70, 70))):
        heads = ah.attach(model := Model(mask), x)
        with heads.ablate("0.0", "mean", source=x, site="v"), heads.record("0.1") as recording:
            found.append((model(x), recording.pattern("0.1"), recording.summary().entropy + 0))
        assert heads.kinds == ["decoder"]
    assert_close(*found)


@pytest.mark.parametrize(("size", "place"), [("batch", 0), ("heads", 1)])
def test_a_size_that_the_function_reads_must_be_given(size, place):
    def shows(*at):
        return at[3] > at[place]

    q, one = torch.randn(2, 2, 5, 4), torch.randn(1, 1, 5, 4)
    left_out = copy.deepcopy(ah.sparse_mask(shows, 5, 5).to("cpu"))
    for attend in (ah.attention, lambda q, k, v, mask: ah.flex_attention(q, k, v, None, mask)):
        with pytest.raises(
            ValueError, match=f"reads {size[0]}, but sparse_mask was given no {size}="
        ):
            attend(q, q, q, left_out)
    first = torch.arange(5) > 0
    torch.testing.assert_close(
        ah.attention(one, one, one, left_out), ah.attention(one, one, one, first)
    )
    shared = ah.sparse_mask(shows, 5, 5, **{size: 1})
    torch.testing.assert_close(ah.attention(q, q, q, shared), ah.attention(q, q, q, first))
