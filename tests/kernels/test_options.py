"""Each option of attention against the float64 reference, alone and all together."""

import math

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import value_and_gradients
from targets import (
    DTYPES,
    EVERY_TARGET,
    HALF_DTYPES,
    assert_attention_accurate,
    each_dtype,
    on,
    one_dtype_per_kernel,
)

each_shape = pytest.mark.parametrize(("queries", "keys"), [(203, 330), (300, 113), (3, 600)])


@one_dtype_per_kernel(torch.bfloat16)
@each_shape
@pytest.mark.parametrize(
    "options",
    [
        {"window": (0, 0)},
        {"window": (70, 0)},
        {"window": (-1, 40)},
        {"window": (40, -1)},
        {"window": (33, 100), "causal": True},
        {"window": (2**70, 2**31)},
        {"window": (20, 0), "keep_first": 4},
        {"window": (20, 5), "keep_first": 150},
        {"window": (20, 5), "keep_first": 150, "causal": True},
        {"window": (0, 0), "keep_first": 2**40},
        {"keep_first": 7, "causal": True},
    ],
    ids=str,
)
def test_windows(target, dtype, queries, keys, options):
    inputs = target.qkv(queries, keys, 16, dtype, heads=(1, 1))
    assert_attention_accurate(ah.attention, inputs, **options)


@one_dtype_per_kernel(torch.bfloat16)
@each_shape
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_a_window_for_each_head(target, dtype, queries, keys, index_dtype):
    largest = torch.iinfo(index_dtype).max
    window = target.tensor([[0, 0], [130, 0], [-1, 3], [9, largest]], index_dtype)
    inputs = target.qkv(queries, keys, 16, dtype, heads=(4, 2))
    assert_attention_accurate(ah.attention, inputs, window=window, keep_first=2)


@each_dtype()
@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("softcap", [1e-30, 0.01, 2, 50.0, 1e4, 1e30])
def test_soft_caps(target, dtype, queries, softcap):
    def exact_cap(q, k, v, **options):
        """16 bits cannot hold the extreme caps, where plain PyTorch would give NaN."""
        wide = torch.promote_types(q.dtype, torch.float32)
        return ah.reference.attention(q.to(wide), k.to(wide), v.to(wide), **options).to(q.dtype)

    reference = ah.reference.attention if 1 <= softcap <= 50 else exact_cap
    inputs = target.qkv(queries, 150, 16, dtype)
    scale = 0.05 if softcap == 0.01 else 0.5  # test_accuracy_limits.py has that cap at 0.5
    assert_attention_accurate(
        ah.attention, inputs, reference=reference, softcap=softcap, scale=scale
    )


@each_dtype()
@each_shape
@pytest.mark.parametrize("causal", [False, True])
def test_alibi(target, dtype, queries, keys, causal):
    inputs = target.qkv(queries, keys, 16, dtype, heads=(4, 2))
    slopes = target.tensor([0.5, 2**-8, 0.0, -0.01])
    assert_attention_accurate(ah.attention, inputs, alibi_slopes=slopes, causal=causal)


@one_dtype_per_kernel(torch.bfloat16)
def test_a_bias_that_grows_past_the_last_query_leaves_gradients_finite(target, dtype):
    """The rows that pad a tile lie further from the keys than any query does."""
    q, k, v = target.qkv(17, 20, 16, dtype, heads=(4, 4))
    inputs = [8 * q, k, v]  # or so steep a slope would leave each row a single key
    assert_attention_accurate(ah.attention, inputs, alibi_slopes=target.tensor([-4.0] * 4))


@each_dtype()
@each_shape
def test_sinks(target, dtype, queries, keys):
    """With more queries than keys, the first see nothing but their sink."""
    inputs = target.qkv(queries, keys, 16, dtype, heads=(6, 2))
    sinks = target.tensor([0.0, 4.0, -3.0, 200.0, -1e30, -math.inf])
    assert_attention_accurate(ah.attention, inputs, sinks=sinks, causal=True)
    assert_attention_accurate(ah.attention, inputs, sinks=sinks.clamp(min=-9), return_lse=True)


@each_dtype()
@each_shape
def test_lse_and_its_gradient(target, dtype, queries, keys):
    inputs = target.qkv(queries, keys, 16, dtype)
    assert_attention_accurate(ah.attention, inputs, causal=True, return_lse=True)


@each_dtype(HALF_DTYPES)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=str)
def test_the_lse_of_16_bit_inputs_is_as_exact_as_float32(target, dtype, queries, options):
    inputs = target.qkv(queries, 300, 64, dtype)
    _, lse = ah.attention(*inputs, return_lse=True, **options)
    _, exact = ah.reference.attention(*(x.double() for x in inputs), return_lse=True, **options)
    assert lse.dtype == torch.float32
    assert (lse - exact).abs().max() < 64 * torch.finfo(torch.float32).eps * exact.max()


@one_dtype_per_kernel(torch.bfloat16)
def test_only_the_lse_is_used(target, dtype):
    def lse_of(attend):
        return lambda *inputs, **options: attend(*inputs, return_lse=True, **options)[1]

    q, k, v = target.qkv(70, 90, 16, dtype)
    grads = value_and_gradients(lse_of(ah.attention), [q, k, v], torch.ones_like(q[..., 0]).float())
    assert not grads[3].any()
    assert_attention_accurate(
        lambda q, k, v: lse_of(ah.attention)(q, k, v),
        [q, k, v],
        reference=lambda q, k, v: lse_of(ah.reference.attention)(q, k, v) + 0 * v.sum(),
    )


@one_dtype_per_kernel(torch.bfloat16)
def test_a_row_with_no_key_passes_on_no_gradient_of_its_lse(target, dtype):
    inputs = target.qkv(40, 20, 16, dtype)
    grad_lse = torch.ones(2, 40, device=target.device)
    grad_lse[:, :20] = math.nan  # as from torch.logsumexp over nothing but -inf
    _, lse, *grads = value_and_gradients(
        lambda *qkv: ah.attention(*qkv, causal=True, return_lse=True),
        inputs,
        (torch.ones_like(inputs[0]), grad_lse),
    )
    assert (lse[:, :20] == -math.inf).all()
    assert all(grad.isfinite().all() for grad in grads)


@on(EVERY_TARGET)
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [*zip(DTYPES, [24] * 4, strict=True), *zip(HALF_DTYPES * 2, [128, 200, 272], strict=False)],
    ids=str,
)
@pytest.mark.parametrize(("queries", "dropout_p"), [(140, 0.2), (4, 0.0)])
def test_every_option_at_once(target, dtype, dim, queries, dropout_p):
    assert_attention_accurate(
        ah.attention,
        target.qkv(queries, 210, dim, dtype, heads=(2, 1), batch=[2]),
        mask=target.randn(2, queries, 210).masked_fill(~target.bools(210), -math.inf),
        causal=True,
        dropout_p=dropout_p,
        window=target.tensor([[30, 0], [100, 9]]),
        keep_first=5,
        softcap=4.0,
        alibi_slopes=target.tensor([0.1, 0.01]),
        sinks=target.randn(2),
        kv_lengths=target.tensor([203, 77]),
        return_lse=True,
    )


@one_dtype_per_kernel(torch.bfloat16)
@pytest.mark.parametrize("empty", ["batch", "heads", "L", "S", "dim", "value dim"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_options_with_empty_sizes(target, dtype, empty, dropout_p):
    names = ["batch", "heads", "L", "S", "dim", "value dim"]
    batch, heads, queries, keys, dim, value_dim = (0 if name == empty else 3 for name in names)
    assert_attention_accurate(
        ah.attention,
        target.qkv(
            queries, keys, dim, dtype, value_dim=value_dim, heads=[heads] * 2, batch=[batch]
        ),
        mask=target.randn(queries, keys),
        dropout_p=dropout_p,
        window=target.tensor([[1, 1]] * 3)[:heads],
        softcap=4.0,
        alibi_slopes=target.randn(heads),
        sinks=target.randn(heads),
        kv_lengths=target.tensor([keys] * 3)[:batch],
        return_lse=True,
    )


def test_options_with_one_head_and_no_batch(target):
    inputs = [x[0] for x in target.qkv(20, 30, 8, torch.float32)]
    options = {"sinks": target.randn(1), "alibi_slopes": target.randn(1), "dropout_p": 0.5}
    options |= {"kv_lengths": target.tensor([25]), "window": target.tensor([[9, 2]])}
    assert_attention_accurate(ah.attention, inputs, return_lse=True, **options)
