"""`flex_attention` against float64, and against torch's own."""

import math
from functools import partial

import numpy
import pytest
import torch
from torch.nn.attention import flex_attention as torchs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnhead_ext as ah
from attnhead_ext.functional import _score_blocks
from mask_functions import MASKS, mask_functions, written_out
from targets import LargestTensor, assert_accurate, each_dtype

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention|return_lse)")


def exact(q, k, v, score_mod=None, shown=None):
    scores = ah.reference.qk_scores(q, k)
    if score_mod is not None:
        scores = written_out(score_mod, scores.shape, q.device, scores).to(q.dtype)
    return ah.reference.aggregate_values(ah.reference.masked_softmax(scores, shown), v)


def capped(score, b, h, i, j):
    return 2 * torch.tanh(score / 2) - (h + 1) / 50 * (i - j).abs()


def relative(table):
    return lambda score, b, h, i, j: score + table[h, (i - j).clamp(-8, 8) + 8] * (b + 1)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_score_blocks, "_SCORES_PER_BLOCK", {"cpu": 9000, "cuda": 9000})
    monkeypatch.setattr(_score_blocks, "_FEWEST_ROWS", 50)


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.staged
def test_a_cap_and_a_learned_bias_behind_a_mask(target, dtype):
    function = mask_functions(target.device)["documents"]
    mask = torchs.create_block_mask(function, 2, None, 90, 140, target.device)
    shown, inputs = (
        written_out(function, (2, 2, 90, 140), target.device),
        target.qkv(90, 140, 16, dtype, heads=(2, 1), batch=[2]),
    )

    def both(table):
        return lambda score, *at: capped(relative(table)(score, *at), *at)

    assert_accurate(
        lambda q, k, v, table: ah.flex_attention(q, k, v, both(table), mask, enable_gqa=True),
        lambda q, k, v, table: exact(q, k, v, both(table), shown),
        [*inputs, target.randn(2, 17, dtype=dtype)],
    )


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", [None, *MASKS])
@pytest.mark.parametrize("has_score_mod", [False, True])
@pytest.mark.parametrize("block", [128, (64, 48)])
def test_each_mask_in_blocks_of_any_size(name, has_score_mod, block):
    function, sizes = mask_functions().get(name), (2, 4, 270, 300)
    mask = function and torchs.create_block_mask(function, *sizes, "cpu", block)
    shown = function and written_out(function, sizes)
    q, k, v = (
        torch.randn(2, heads, n, 8, dtype=torch.float64)
        for heads, n in ((4, 270), (2, 300), (2, 300))
    )
    score_mod = relative if has_score_mod else lambda _: None
    assert_accurate(
        lambda q, k, v, table: (
            ah.flex_attention(q, k, v, score_mod(table), mask, enable_gqa=True) + 0 * table.sum()
        ),
        lambda q, k, v, table: exact(q, k, v, score_mod(table), shown) + 0 * table.sum(),
        [q, k, v, torch.randn(4, 17, dtype=torch.float64)],
    )


@pytest.mark.parametrize("score_mod", [None, capped])
def test_lse_and_largest_scores(score_mod):
    mask = torchs.create_block_mask(mask_functions()["some see nothing"], None, None, 80, 90, "cpu")
    q, k, v = (torch.randn(2, 2, n, 16) for n in (80, 90, 90))
    request = torchs.AuxRequest(lse=True, max_scores=True)
    out, aux = ah.flex_attention(q, k, v, score_mod, mask, 0.3, return_aux=request)
    assert_close(
        (out, aux.lse), torchs.flex_attention(q, k, v, score_mod, mask, 0.3, return_lse=True)
    )
    scores, sizes = 0.3 * q @ k.mT, (2, 2, 80, 90)
    logits = scores if score_mod is None else written_out(score_mod, sizes, scores=scores)
    assert_close(
        aux.max_scores, logits.where(written_out(mask.mask_mod, sizes), -math.inf).amax(-1)
    )

    def lse(q):
        return ah.flex_attention(q, k.double(), v.double(), score_mod, mask, return_lse=True)[
            1
        ].clamp(min=-9)

    assert torch.autograd.gradcheck(lse, q.double().requires_grad_(), fast_mode=True)


def lists():
    """Row 0 asks the function in block 2, and row 1 sees all of block 0 and asks in block 1."""
    counts, full_counts = (torch.tensor([[x]], dtype=torch.int32) for x in ([1, 1], [0, 1]))
    indices, full = (
        torch.tensor([[x]], dtype=torch.int32)
        for x in ([[2, 0, 1], [1, 2, 0]], [[1, 0, 2], [0, 1, 2]])
    )
    return counts, indices, full_counts, full


@pytest.mark.parametrize("size", [16, 128])
def test_block_lists_decide_and_the_function_is_asked_at_each_call(size):
    step = torch.tensor(2)

    def function(b, h, i, j):
        return (j + h) % step == 0

    mask = torchs.BlockMask.from_kv_blocks(*lists(), size, function)
    asked, full = (
        torch.tensor(x).bool().repeat_interleave(size, 0).repeat_interleave(size, 1)
        for x in ([[0, 0, 1], [0, 1, 0]], [[0, 0, 0], [1, 0, 0]])
    )
    q, k, v = (torch.randn(1, 2, n * size, 16) for n in (2, 3, 3))
    for _ in range(2):
        shown = full | asked & written_out(function, (1, 2, 2 * size, 3 * size))
        assert_close(ah.flex_attention(q, k, v, block_mask=mask), exact(q, k, v, None, shown))
        step += 1


@pytest.mark.slow
def test_block_lists_mean_what_they_do_in_torchs_compiled_kernel():
    mask = torchs.BlockMask.from_kv_blocks(*lists(), 128, lambda b, h, i, j: (j + h) % 2 == 0)
    q, k, v = (torch.randn(1, 2, n, 16) for n in (256, 384, 384))
    compiled = torch.compile(torchs.flex_attention, dynamic=False)
    assert_close(ah.flex_attention(q, k, v, capped, mask), compiled(q, k, v, capped, mask))


def test_captured_tensors_of_every_make_get_their_gradients():
    class Straight(torch.autograd.Function):
        generate_vmap_rule = True
        forward, setup_context = staticmethod(lambda x: x.round()), staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, grad: grad)

    def run(attend, q, gain):
        twice, out = 2 * gain, 0
        for table in (gain.sin(), gain.cos()):  # by backward, `table` is the last one

            def score_mod(score, b, h, i, j):
                return Straight.apply(score * gain[h]) + twice[0] * table[j % 2]  # noqa: B023

            out = out + attend(q, q, q, score_mod)
        return out

    inputs = [torch.randn(1, 2, 9, 4, dtype=torch.float64), torch.randn(2, dtype=torch.float64)]
    assert_accurate(partial(run, ah.flex_attention), partial(run, exact), inputs)
    checkpointed = partial(checkpoint, run, ah.flex_attention, use_reentrant=False)
    assert_accurate(checkpointed, partial(run, exact), inputs)


@pytest.mark.parametrize("gains", [(1.0, 2.0), numpy.array([1, 5])])
def test_a_number_that_has_changed_by_backward_is_refused(gains):
    q, outs = torch.randn(1, 1, 4, 2, requires_grad=True), []
    for gain in gains:
        outs.append(ah.flex_attention(q, q, q, lambda score, *_: score * gain))  # noqa: B023
    with pytest.raises(RuntimeError, match="reads a loop's variable"):
        sum(outs).sum().backward()


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward, setup_context = staticmethod(lambda x: x.clone()), staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, grad: -grad)


@pytest.mark.parametrize(
    "choice",
    [
        lambda flag, s, i, j: s * (i if flag else j),
        lambda flag, s, i, j: (s * i, s * j)[flag],
        lambda flag, s, i, j: s * torch.div(i - j, 2, rounding_mode="floor" if flag else "trunc"),
        lambda flag, s, i, j: s.to(torch.half if flag else torch.bfloat16),
        lambda flag, s, i, j: s * torch.tensor(numpy.array([1.0, flag]))[i % 2],
        lambda flag, s, i, j: Reversed.apply(s) if flag else s.clone(),
    ],
)
def test_any_other_change_by_backward_is_refused(choice):
    q, outs = torch.randn(1, 1, 4, 2, requires_grad=True), []
    for flag in (False, True):
        outs.append(ah.flex_attention(q, q, q, lambda s, b, h, i, j: choice(flag, s, i, j)))  # noqa: B023
    outs[1].sum().backward()
    with pytest.raises(RuntimeError, match="reads a loop's variable"):
        outs[0].sum().backward()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "shows",
    [
        lambda b, h, i, j: i > j + 20,
        lambda b, h, i, j: (i > j + 20 + h) & (b == 1),
        lambda b, h, i, j: (i > j + 20) & (h == 2),
        lambda b, h, i, j: (i > j + 20) & (b + h == 3),
    ],
)
@pytest.mark.parametrize("tokens", [30, 150])
def test_a_function_is_asked_only_about_visible_pairs(shows, tokens):
    """A lookup at any other is out of range, and the logarithm there is NaN."""
    sizes = (2, 3, tokens, tokens)
    shown = written_out(shows, sizes)
    table = torch.zeros(1)

    def ours(q, gain):
        def score_mod(s, b, h, i, j):
            return s - gain[h] * torch.log(i - j) + table[9 * (~shown[b, h, i, j]).long()]

        return ah.flex_attention(
            q, q, q, score_mod, ah.sparse_mask(shows, tokens, tokens, batch=2, heads=3)
        )

    def expected(q, gain):
        return exact(
            q, q, q, lambda s, b, h, i, j: s - gain[h] * torch.log((i - j).clamp(min=1)), shown
        )

    assert_accurate(ours, expected, [torch.randn(2, 3, tokens, 4), torch.randn(3)])


def test_a_mask_that_hides_everything_never_asks():
    q, mask = torch.ones(1, 1, 5, 4), ah.sparse_mask(lambda b, h, i, j: i < 0, 5, 5)
    assert not ah.flex_attention(q, q, q, lambda *_: 1 / 0, mask).any()


def test_index_arithmetic_does_not_wrap():
    q, k, v = torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 70_000, 1), torch.arange(70_000.0)
    out = ah.flex_attention(q, k, v.view_as(k), lambda s, b, h, i, j: s - (i - j) ** 2 * 100)
    assert out.item() < 1e-6


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3)])
@pytest.mark.parametrize("score_mod", [None, capped])
def test_the_output_lies_as_the_query_does(order, score_mod):
    q, v = torch.empty_permuted((2, 3, 5, 16), order).normal_(), torch.randn(2, 3, 5, 32)
    expected = torchs.flex_attention(q, q, v, score_mod)
    assert_close(ah.flex_attention(q, q, v, score_mod), expected, check_stride=True)


def test_a_captured_parameter_that_is_unused_gets_no_gradient():
    q, used, unused = (
        torch.randn(1, 2, 5, 4),
        torch.ones(2, requires_grad=True),
        torch.ones(2, requires_grad=True),
    )
    ah.flex_attention(q, q, q, lambda s, b, h, i, j: (s * used[h], unused[h])[0]).sum().backward()
    assert used.grad.any()
    assert unused.grad is None


def test_a_block_mask_for_the_kv_heads():
    counts = torch.tensor([[[1], [2]]], dtype=torch.int32)
    indices = torch.tensor([[[[1, 0]], [[0, 1]]]], dtype=torch.int32)
    mask = torchs.BlockMask.from_kv_blocks(
        counts, indices, None, None, 128, lambda b, h, i, j: j % 4 != h
    )
    q, k = torch.randn(1, 4, 128, 16), torch.randn(1, 2, 256, 16)
    shown = written_out(lambda b, h, i, j: (j % 4 != h) & ((h >= 2) | (j >= 128)), (1, 4, 128, 256))
    assert_close(
        ah.flex_attention(q, k, k, None, mask, enable_gqa=True), exact(q, k, k, None, shown)
    )


@pytest.mark.usefixtures("small_blocks")
def test_a_function_that_changes_an_index_and_is_nan_where_hidden():
    def function(score, b, h, i, j):
        h += 1
        return score * h / torch.sqrt(i - j + 1.0)

    def finite(score, b, h, i, j):
        return score * (h + 1) / torch.sqrt((i - j).abs() + 1.0)

    mask, shown = (
        ah.sparse_mask(lambda b, h, i, j: i >= j, 200, 200),
        torch.ones(200, 200).tril().bool(),
    )
    assert_accurate(
        lambda q: ah.flex_attention(q, q, q, function, mask),
        lambda q: exact(q, q, q, finite, shown),
        [torch.randn(1, 2, 200, 8)],
    )


def test_a_learned_16_bit_tensor_keeps_its_dtype_inside_the_function():
    q, (left, right) = torch.randn(1, 2, 9, 4).bfloat16(), torch.randn(2, 9, 3).bfloat16()

    def attend():
        return ah.flex_attention(q, q, q, lambda score, b, h, i, j: score + left[i] @ right[j])

    expected = attend()
    left = left.clone().requires_grad_()
    assert torch.equal(found := attend(), expected)
    assert torch.autograd.grad(found.sum(), left)[0].dtype == torch.bfloat16


def test_scores_that_are_hidden_huge_or_constant():
    q = torch.randn(1, 2, 9, 4)
    for score_mod in (
        lambda score, b, h, i, j: torch.where(i > j, score, -math.inf),
        lambda score, b, h, i, j: score - 1e30 * (i > 4),
        lambda score, b, h, i, j: j / 3,
    ):
        assert_close(ah.flex_attention(q, q, q, score_mod), exact(q, q, q, score_mod))
    assert not ah.flex_attention(q, q[:, :, :0], q[:, :, :0], capped).any()


def test_memory_is_linear_with_backward():
    q = torch.randn(1, 2, 4096, 8, requires_grad=True)
    with LargestTensor() as largest:
        ah.flex_attention(q, q, q, capped).sum().backward()
    assert largest.size <= 2 * 4096**2 // 16


def test_under_autocast_and_compile():
    q, mask = torch.randn(1, 2, 9, 4), ah.sparse_mask(lambda b, h, i, j: i >= j, 9, 9)
    with torch.autocast("cpu"):
        found = ah.flex_attention(q, q, q, capped, mask)
    assert torch.equal(found, ah.flex_attention(*[q.bfloat16()] * 3, capped, mask))
    compiled = torch.compile(ah.flex_attention, backend="eager")
    assert torch.equal(*(f(q, q, q, capped, mask) for f in (compiled, ah.flex_attention)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"score_mod": lambda s, b, h, i, j: i > j},
            TypeError,
            "returned torch.bool, and must return a float",
        ),
        ({"score_mod": lambda s, *_: s.expand(2)}, TypeError, "must return a scalar tensor"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, TypeError, "reads the value"),
        ({"block_mask": torch.ones(9, 9)}, TypeError, "must be a BlockMask"),
        (
            {"block_mask": torchs.create_block_mask(torchs.noop_mask, 1, 1, 9, 8, "cpu")},
            ValueError,
            "was made for",
        ),
        (
            {"key": torch.ones(1, 1, 9, 4), "value": torch.ones(1, 1, 9, 4)},
            ValueError,
            "enable_gqa=True",
        ),
        ({"return_lse": True, "return_aux": torchs.AuxRequest()}, ValueError, "cannot both"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        ah.flex_attention(
            **dict.fromkeys(("query", "key", "value"), torch.ones(1, 2, 9, 4)) | options
        )
