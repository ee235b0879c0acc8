"""The circuit tools on models that nobody has described, against sums written out by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import attnhead_ext as ah
from models import assert_near

WIDTH, HEADS, TOKEN = 24, 3, 5
IDS = torch.randint(40, (2, 9), generator=torch.Generator().manual_seed(0))


class Norm(nn.Module):
    """Ways to write one norm. With `scale`, that is used in the place of its own."""

    def __init__(self, form):
        super().__init__()
        self.form, self.gain = form, nn.Parameter(1 + 0.3 * torch.randn(WIDTH))

    def centred(self, x):
        return x - x.mean(-1, keepdim=True) if self.form in ("fused", "gain first") else x

    def forward(self, x):
        self.size = self.centred(x).square().mean(-1, keepdim=True).sqrt().detach()
        if self.form == "fused":
            return functional.layer_norm(x, (WIDTH,), self.gain, eps=0)
        if self.form == "gain first":
            return (
                self.gain * (x - x.mean(-1, keepdim=True)) / x.std(-1, correction=0, keepdim=True)
            )
        if self.form == "in place":
            scale, x = x.square().mean(-1, keepdim=True).rsqrt(), x.clone()
            x *= scale
            return x * self.gain
        return torch.rms_norm(x, (WIDTH,), eps=0) * self.gain


class Block(nn.Module):
    def __init__(self, form, after):
        super().__init__()
        self.norm, self.after = Norm(form), after
        self.qkv, self.mlp = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH)
        self.gate, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        self.stream, read = x, self.norm(x)
        q, k, v = self.qkv(read).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        self.gated = out.transpose(1, 2).flatten(2) * self.gate(read).sigmoid()
        written = 0.5 * self.out(self.gated)
        written += x
        return self.after(written + self.mlp(written).relu())


class Model(nn.Module):
    def __init__(self, form="fused", after=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.unembed = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 40)
        self.blocks = nn.Sequential(Block(form, after()), Block(form, nn.Identity()))
        self.norm = Norm(form)

    def forward(self, ids):
        return 3 * self.unembed(self.norm(self.blocks(self.embed(ids))))


each_norm = pytest.mark.parametrize("form", ["fused", "gain first", "in place", "rms"])


@each_norm
def test_logit_attribution_holds_gates_and_scales(form):
    table = ah.attach(model := Model(form), IDS).logit_attribution(IDS, TOKEN)
    model(IDS)
    for layer, block in enumerate(model.blocks):
        gated, W_O = (
            block.gated[:, -1].unflatten(1, (HEADS, -1)),
            block.out.weight.T.unflatten(0, (HEADS, -1)),
        )
        written = model.norm.centred(0.5 * torch.einsum("bhe,hed->hbd", gated, W_O))
        read = written / model.norm.size[:, -1] * model.norm.gain
        assert_near(table[layer], (3 * read @ model.unembed.weight[TOKEN]).mean(1).detach(), 1e-4)


@each_norm
@pytest.mark.parametrize("layer", [0, 1])
@torch.no_grad()
def test_the_weights_have_the_norms_folded_in(form, layer):
    heads = ah.attach(model := Model(form), IDS)
    block, own = model.blocks[layer], slice(8, 16)
    W_Q, W_K, W_V = (
        block.norm.centred(x[own] * block.norm.gain) for x in block.qkv.weight.chunk(3)
    )
    with heads.ablate(heads.names, site="q"):  # which changes no weight
        qk, ov = heads.qk_circuit(f"{layer}.1"), heads.ov_circuit(f"{layer}.1")
    assert_near(qk.full(), W_Q.T @ W_K)
    assert_near(ov.full(), W_V.T @ block.norm.centred(0.5 * block.out.weight.T[own]))
    assert (qk.note, "gate" in ov.note) == ("", True)
    assert heads.copying().isfinite().all()


class HiddenNorm(nn.Module):
    """As a fused kernel of another library would be: we see nothing of what it does."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return functional.normalize(x, dim=-1)

        @staticmethod
        def backward(ctx, gradient):
            size = (x := ctx.saved_tensors[0]).norm(dim=-1, keepdim=True)
            return gradient / size - x * (gradient * x).sum(-1, keepdim=True) / size**3

    def forward(self, x):
        return self.Function.apply(x)


@pytest.mark.parametrize("after", [nn.Tanh, nn.GELU, HiddenNorm])
def test_a_stream_that_bends_is_refused_by_name(after):
    heads, message = ah.attach(Model(after=after), IDS), f"blocks.0.after, a {after.__name__}"
    with pytest.raises(NotImplementedError, match=message):
        heads.logit_attribution(IDS, TOKEN)
    with pytest.raises(NotImplementedError, match=message):
        heads.edges(IDS, IDS.flip(1), lambda outputs, _: outputs[:, -1, TOKEN])


def test_edges_go_through_the_gate_and_past_the_mlp():
    heads, source = ah.attach(model := Model(), IDS), IDS.flip(1)
    edges = heads.edges(IDS, source, lambda outputs, _: outputs[:, -1, TOKEN])
    outs, (first, second), noted = [], model.blocks, []
    for ids in (source, IDS):
        with heads.record(activations="0.1") as recording:
            model(ids)
        outs.append(recording.activation("0.1"))
    with second.qkv.register_forward_hook(lambda _, __, out: noted.append(out)):
        (gradient,) = torch.autograd.grad(model(IDS)[:, -1, TOKEN].mean(), noted)
    gate = first.gate(first.norm(first.stream)).sigmoid()[..., 8:16]
    sent = 0.5 * ((outs[0] - outs[1]) * gate) @ first.out.weight.T[8:16]
    _, moved = torch.func.jvp(lambda x: second.qkv(second.norm(x)), (second.stream,), (sent,))
    expected = (moved * gradient).sum((0, 1)).view(3, HEADS, -1).sum(2).flatten()
    found = edges[edges.sender == "0.1"].set_index(["site", "receiver"]).effect
    found = [found[site, f"1.{head}"] for site in "qkv" for head in range(HEADS)]
    assert_near(torch.tensor(found).float(), expected.detach(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_proof_allows_for_rounding(dtype):
    expected = ah.attach(Model(), IDS).logit_attribution(IDS, TOKEN)
    assert_near(
        ah.attach(Model().to(dtype), IDS).logit_attribution(IDS, TOKEN) + 0, expected + 0, 0.05
    )
