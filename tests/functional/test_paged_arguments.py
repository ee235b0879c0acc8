"""What `attention_paged` refuses, and how it goes with torch's tools."""

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
from pages import scatter


def arguments(lengths=(40, 7), int8=False):
    q, k, v = torch.randn(2, 4, 3, 8), *torch.randn(2, 2, 2, 40, 8)
    return {"q": q, **scatter(k, v, lengths, int8=int8).arguments}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda x: x[0], r"q has shape .* must be \[batch, heads"),
        ("q", lambda x: x[:, :3], "2 KV heads, which does not divide q's 3"),
        ("q", lambda x: x[..., :4], "k_pages has 8 dims, but q has 4"),
        ("q", lambda x: x[:1], "q's batch is 1"),
        ("k_pages", lambda x: x[0, 0], "k_pages has shape"),
        ("k_pages", lambda x: x[:, :, :8], "8 tokens a page, and needs a multiple of 16"),
        ("k_pages", torch.Tensor.half, "must have q's torch.float32, or int8"),
        ("k_pages", torch.Tensor.float, "k_scales goes with int8 pages"),
        ("k_pages", lambda x: x.to("meta"), "k_pages is on meta"),
        ("v_scales", lambda _: None, "v_scales goes with int8 pages"),
        ("v_scales", torch.Tensor.double, "must be float32"),
        ("k_scales", lambda x: x[1:], "must have a scale for each token"),
        ("page_table", torch.Tensor.float, "must hold integers"),
        ("page_table", torch.Tensor.tolist, "page_table is a list"),
        ("page_table", lambda x: x[:, None], r"With 4-D pages it must be \[batch, most pages"),
        ("page_table", lambda x: x[:, :1].expand(-1, 2**26), "more than the limit"),
        ("kv_lengths", lambda x: x[:, None], r"kv_lengths has shape \[2, 1\]"),
    ],
)
def test_bad_arguments(name, change, message):
    given = arguments(int8=True)
    with pytest.raises((TypeError, ValueError), match=message):
        ah.attention_paged(**given | {name: change(given[name])})


def test_k_and_v_must_match():
    plain, rounded = arguments(), arguments(int8=True)
    with pytest.raises(TypeError, match=r"v_pages has dtype torch\.float32, but k_pages"):
        ah.attention_paged(**rounded | {"v_pages": plain["v_pages"], "v_scales": None})
    with pytest.raises(ValueError, match="must have the pages of k_pages"):
        ah.attention_paged(**plain | {"v_pages": plain["v_pages"][1:]})


@pytest.mark.parametrize("name", ["q", "v_pages", "sinks"])
def test_it_runs_with_gradients_on_but_has_none(name):
    given = arguments() | {"sinks": torch.randn(4)}
    expected = ah.attention_paged(**given)
    with pytest.raises(NotImplementedError, match="no derivatives"):
        torch.func.jvp(lambda x: ah.attention_paged(**given | {name: x}), *[(given[name],)] * 2)
    given[name].requires_grad_()
    out = ah.attention_paged(**given)
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="no derivatives"):
        out.sum().backward()


@pytest.mark.parametrize("lengths", [[40, 7], [[40, 3], [0, 17]]], ids=["shared", "own"])
def test_compile_export_vmap_and_meta(lengths):
    class Model(torch.nn.Module):
        def forward(self, given):
            return ah.attention_paged(**given, causal=True)

    given = arguments(lengths, int8=True)
    expected = Model()(given)
    assert_close(torch.compile(Model(), fullgraph=True, backend="aot_eager")(given), expected)
    assert_close(torch.export.export(Model(), (given,)).module()(given), expected)
    both = torch.vmap(lambda q: Model()(given | {"q": q}))(torch.stack([-given["q"], given["q"]]))
    assert_close(both[1], expected)
    assert Model()({name: x.to("meta") for name, x in given.items()}).shape == expected.shape


class Decoder(torch.nn.Module):
    def forward(self, given):
        return ah.attention_paged(**given, causal=True)


def test_an_attached_model_is_recorded_and_ablated():
    q, k, v = torch.randn(2, 4, 3, 8), *torch.randn(2, 2, 2, 40, 8)
    model, given = Decoder(), {"q": q, **scatter(k, v, [33, 33]).arguments}
    heads = ah.attach(model, (given,))
    with heads.record("0.2") as recording, heads.ablate("0.1"):
        assert not model(given)[:, 1].any()
    expected = ah.attention_pattern(q, k[:, :, :33], causal=True)[:, 2]
    assert_close(recording.pattern("0.2")[:, 30:, :33], expected)

    ragged = {"q": q, **scatter(k, v, [[33, 5], [33, 9]]).arguments}
    with heads.ablate("0.1"):
        assert not model(ragged)[:, 1].any()
    with pytest.raises(NotImplementedError, match="lengths of their own"), heads.record():
        model(ragged)
