"""Subclasses of Tensor whose memory is not their value give the right result, or are refused."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import attnhead_ext as ah
from targets import LargestTensor

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


def through_the_module(q, k, v, mask):
    torch.manual_seed(0)
    module = ah.MultiheadAttention(8, 2, batch_first=True)
    is_plain = type(mask) is torch.Tensor  # in which True means blocked
    return module(q[0], k[0], v[0], attn_mask=~mask if is_plain else mask)


LENGTHS, SLOPES = torch.tensor([3]), torch.tensor([0.5, 0.1])
FUNCTIONS = {
    "attention": ah.attention,
    "causal": lambda *given: ah.attention(*given, causal=True),
    "positions": lambda *given: ah.attention(*given, window=(1, 1), alibi_slopes=SLOPES),
    "kept keys": lambda *given: ah.attention(*given, window=(0, 0), keep_first=3),
    "cache": lambda *given: ah.attention(*given, kv_lengths=LENGTHS),
    "sdpa": ah.scaled_dot_product_attention,
    "causal sdpa": lambda *given: ah.scaled_dot_product_attention(*given, is_causal=True),
    "pattern": lambda q, k, v, mask: ah.attention_pattern(q, k, mask),
    "statistics": lambda q, k, v, mask: ah.head_stats(q, k, mask),
    "softmax": lambda q, k, v, mask: ah.masked_softmax(q @ k.mT, mask),
    "module": through_the_module,
    "reference": ah.reference.attention,
}


def test_the_smallest_case():
    q, v = torch.zeros(1, 1, 2, 1), torch.tensor([1.0, 3.0]).view(1, 1, 2, 1)
    out = ah.scaled_dot_product_attention(q, q, v, causal_upper_left(2, 2))
    assert out.flatten().tolist() == [1, 2]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 4)])
def test_torchs_bias_objects_are_the_masks_they_stand_for(name, make, queries, keys):
    q, k, v = (torch.randn(1, 2, tokens, 8) for tokens in (queries, keys, keys))
    dense = torch.ones(queries, keys).tril(0 if make is causal_upper_left else keys - queries) > 0
    assert_close(*(FUNCTIONS[name](q, k, v, mask) for mask in (make(queries, keys), dense)))


@pytest.mark.parametrize(
    ("name", "make"),
    [("sdpa", causal_upper_left), ("sdpa", causal_lower_right), ("attention", causal_lower_right)],
)
def test_they_build_no_mask_where_causal_means_the_same(name, make):
    q, k, bias = torch.randn(1, 1, 100, 2), torch.randn(1, 1, 200, 2), make(100, 200)
    with LargestTensor() as largest:
        FUNCTIONS[name](q, k, k, bias)
    assert largest.size < 1000


class OnlyForAttention(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            return function(*arguments[:3], is_causal=True)
        return super().__torch_function__(function, types, arguments, options)


class Doubled(torch.Tensor):
    """Every function sees twice what it stores."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            values = [2 * x if isinstance(x, cls) else x for x in arguments]
            return function(*values, **options or {})


class Labelled(torch.Tensor):
    pass


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "reference"])
def test_a_mask_whose_meaning_is_unknown_is_refused(name):
    given = torch.randn(3, 1, 2, 4, 8)
    moved = causal_upper_left(4, 4).double()  # which has lost all but its uninitialised memory
    for mask in (torch.zeros(4, 4).as_subclass(OnlyForAttention), moved):
        with pytest.raises(TypeError, match=f"mask is a {type(mask).__name__}, whose memory"):
            FUNCTIONS[name](*given, mask)
    with pytest.raises(ValueError, match=r"mask has shape \[4, 5\]"):
        FUNCTIONS[name](*given, causal_lower_right(4, 5))


@pytest.mark.parametrize(("kind", "factor"), [(Doubled, 2), (Labelled, 1)])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks"])
def test_other_subclasses_give_their_value(kind, factor, name):
    given = dict(zip(("q", "k", "v", "mask"), torch.randn(4, 1, 2, 4, 4), strict=True))
    given["sinks"] = torch.randn(2)
    found = ah.attention(**given | {name: given[name].as_subclass(kind)})
    assert_close(torch.Tensor(found), ah.attention(**given | {name: factor * given[name]}))


def test_a_bias_object_is_no_input():
    bias = causal_lower_right(4, 4)
    with pytest.raises(TypeError, match="v is a CausalBias"):
        ah.attention(torch.ones(4, 4), torch.ones(4, 4), bias)
