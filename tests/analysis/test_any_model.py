"""Models of other makes than transformers', against copies that run their own attention."""

import copy
import io
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import any_models
import attnhead_ext as ah
import models
from any_models import assert_same_step, gradients, small_gpt, tokens
from models import assert_near

each_model = pytest.mark.parametrize("name", any_models.CASES)


def attached_copy(case):
    ours = copy.deepcopy(case.model)
    return ours, ah.attach(ours, case.example)


def columns(case, heads, name):
    """The weights of the case's own model through which this head writes."""
    layer, head = map(int, name.split("."))
    count = sum(x.startswith(f"{layer}.") for x in heads.names)
    projection = case.projection(case.model.get_submodule(heads.layers[layer]), case.model)
    return projection.weight.detach().unflatten(1, (count, -1))[:, head]


@each_model
@pytest.mark.parametrize("training", [False, True])
def test_outputs_and_gradients_come_from_our_kernels_and_stay_the_same(name, training):
    case = any_models.case(name)
    case.model.train(training)
    ours, _ = attached_copy(case)
    with profile() as profiled:
        found = gradients(ours, case.run(ours))
    assert_same_step(found, gradients(case.model, case.run(case.model)))
    assert not [x.key for x in profiled.key_averages() if "aten" in x.key and "attention" in x.key]
    assert not [x.key for x in profiled.key_averages() if "softmax" in x.key]


@each_model
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_zero_ablation_is_zeroed_weights(name, training):
    case = any_models.case(name)
    case.model.train(training)
    ours, heads = attached_copy(case)
    plain, chosen = case.run(ours), heads.names[1::4]
    for head in chosen:
        columns(case, heads, head).zero_()
    with heads.ablate(chosen), heads.record() as recording:
        found = case.run(ours)
    assert_near(found, case.run(case.model))
    assert not torch.allclose(found, plain, atol=1e-4)
    assert recording.summary().entropy.isfinite().all()
    with heads.ablate(heads.names, "patch", source=case.example):
        assert_near(case.run(ours), plain)


@pytest.mark.parametrize("name", ["gpt", "transformer", "timm", "sentence transformer"])
def test_importance_is_the_slope_along_a_heads_weights(name):
    case = any_models.case(name)
    _, heads = attached_copy(case)

    def loss(outputs, _=None):
        outputs = outputs["sentence_embedding"] if isinstance(outputs, dict) else outputs
        return outputs.mul(3).sin().flatten(1).sum(1)

    weight = case.projection(case.model.get_submodule(heads.layers[1]), case.model).weight
    slopes = [
        torch.autograd.grad(x, weight, retain_graph=True)[0] * weight
        for x in loss(case.run(case.model.eval()))
    ]
    table = heads.importance([case.example], loss=loss)
    expected = torch.stack(slopes).unflatten(2, (table.shape[1], -1)).sum((1, 3)).abs().mean(0)
    assert_near(table[1], expected.detach(), 1e-4)


@each_model
def test_detach_and_pickling(name):
    case = any_models.case(name)
    ours, heads = attached_copy(case)
    assert ours.state_dict().keys() == case.model.state_dict().keys()
    with heads.ablate("0.1"):
        ablated, file = case.run(ours), io.BytesIO()
        torch.save(ours, file)
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_near(case.run(opened), case.run(case.model))
    with ah.attach(opened).ablate("0.1"):
        assert_close(case.run(opened), ablated)
    for model in (ours, opened):
        ah.attach(model).detach()
        assert torch.equal(case.run(model), case.run(case.model))
        assert not [x for module in model.modules() for x in vars(module) if "attnhead" in x]
        for own, original in zip(model.modules(), case.model.modules(), strict=True):
            assert len(own._forward_pre_hooks) == len(original._forward_pre_hooks)


def test_a_pickle_runs_in_a_new_process(tmp_path):
    case = any_models.case("transformer")
    with ah.attach(case.model).ablate("0.1"):
        case.run(case.model)
        torch.save((case.model, case.example), tmp_path / "saved.pt")
    code = "import torch; model, example = torch.load('saved.pt', weights_only=False);"
    code += "torch.save(model(**example), 'out.pt')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "out.pt"), case.run(case.model))


@pytest.mark.parametrize("has_example", [False, True])
def test_tables_say_each_layers_kind(has_example):
    case = any_models.case("transformer")
    heads = ah.attach(case.model, case.example if has_example else None)
    with heads.record() as recording:
        case.run(case.model)
    kinds, summary = ["encoder"] * 2 + ["decoder", "cross"] * 2, recording.summary()
    assert heads.kinds == list(summary.entropy.kinds) == kinds
    assert [line.split()[0] for line in str(summary.entropy).splitlines()[2:8]] == kinds
    assert summary.to_pandas().kind.tolist()[::4] == kinds
    assert recording.stats("0.0").entropy[1, 4:].isnan().all()  # padding
    t5 = ah.attach(models.small("t5"))
    assert t5.kinds == ["encoder"] * 3 + ["decoder", "cross"] * 3
    assert "All layers are decoder" in str(ah.attach(small_gpt(), tokens()).scan())


def test_the_default_losses():
    model, ids = small_gpt(), tokens()
    heads = ah.attach(model, ids)

    def next_token(logits, ids):
        return functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none").mean(1)

    expected, labels = heads.importance(ids, loss=next_token), ids.roll(-1, 1)
    labels[:, -1] = -100
    for batches in (ids, (ids[:1], ids[1:]), [(ids, labels)], {"tokens": ids, "labels": labels}):
        assert_near(heads.importance(batches), expected)
    for model.reentrant in (False, True):
        assert_near(heads.importance(ids), expected)
    assert all(x.grad is None for x in model.parameters())
    model.embed.requires_grad_(False), model.positions.requires_grad_(False)
    with (
        pytest.raises(RuntimeError, match="layer 0 without gradients"),
        pytest.warns(match="requires_grad"),
    ):
        heads.importance(ids)


def test_importance_where_an_example_has_several_windows():
    import timm

    sizes = {
        "img_size": 32,
        "window_size": 4,
        "embed_dim": 8,
        "depths": (2, 1),
        "num_heads": (2, 4),
    }
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=3, **sizes)
    for module in model.modules():
        module.fused_attn = True
    images, labels = torch.randn(3, 3, 32, 32), torch.tensor([0, 2, 1])
    heads = ah.attach(model, images)
    alone = heads.importance(zip(images.split(1), labels.split(1), strict=True))
    assert_near(heads.importance([(images, labels)]).nan_to_num(), alone.nan_to_num(), 1e-4)


class Translator(nn.Module):
    """Tokens first, with a mask among its arguments, and a limit that no embedding shows."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(50, 12), nn.Parameter(torch.randn(20, 1, 12))
        self.layer = nn.TransformerEncoderLayer(12, 2, 16)

    def forward(self, ids, mask=None):
        return self.layer(self.embed(ids) + self.positions[: len(ids)], mask)


@pytest.mark.parametrize("has_mask", [False, True])
def test_scan_gives_tokens_as_the_example_did(has_mask):
    model, mask = Translator().eval(), nn.Transformer.generate_square_subsequent_mask(17)
    heads = ah.attach(model, (torch.zeros(17, 3).long(), mask if has_mask else None))
    scores = heads.scan()
    ids = torch.randint(5, 50, (8, 8), generator=torch.Generator().manual_seed(0)).repeat(1, 2)
    heads.detach()
    x = model.embed(ids.T) + model.positions[:16]
    options = {"attn_mask": mask[:16, :16] if has_mask else None, "average_attn_weights": False}
    patterns = model.layer.self_attn(x, x, x, **options)[1].detach()
    assert_close(scores.induction[0], patterns.diagonal(-7, 2, 3)[..., 1:].mean((0, 2)))


@pytest.mark.parametrize("name", ["gpt", "peft", "sentence transformer", "timm"])
def test_scan_needs_tokens(name):
    _, heads = attached_copy(any_models.case(name))
    if name == "timm":
        with pytest.raises(NotImplementedError, match="needs a model that reads tokens"):
            heads.scan()
    else:
        assert heads.scan().induction.isfinite().all()


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.attend = nn.Linear(8, 24), attend

    def forward(self, x):
        return self.attend(*self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4))


def packed(q, k, v):
    offsets = torch.arange(len(q) + 1) * q.shape[2]
    out = ah.attention_packed(
        *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), offsets, offsets
    )
    return out.unflatten(0, (len(q), -1)).transpose(1, 2)


@pytest.mark.parametrize("attend", [ah.attention, ah.scaled_dot_product_attention, packed])
def test_our_functions(attend):
    model, x = Attending(attend), torch.randn(3, 5, 8)
    expected = model(x) * torch.tensor([1, 0])[:, None, None]
    heads = ah.attach(model, x)
    with heads.ablate("0.1"), heads.record() as recording:
        assert_close(model(x), expected)
    heads.detach()
    model.attend = lambda q, k, _: ah.head_stats(q, k).entropy
    entropy = model(x)
    assert_close(recording.summary().entropy[0], entropy.mean((0, 2)))


def test_our_modules_need_no_example_and_keep_their_heads_names():
    model = nn.Sequential(ah.AttentionHead(8, 8, causal=True), ah.AttentionHead(8, 4))
    with ah.attach(model).ablate("1.0"):
        assert not model(torch.randn(3, 5, 8)).any()
    module = ah.MultiheadAttention(8, 4)
    heads = ah.attach(module)
    module.prune([1])
    assert ah.attach(module) is heads
    assert heads.names == ["0.0", "0.2", "0.3"]


def own_softmax(q, k, v):
    weights = (q @ k.mT / 2).softmax(-1)
    return weights @ v


def talking_heads(q, k, v):
    weights = functional.linear((q @ k.mT).movedim(1, -1), torch.eye(2)).softmax(-2)
    return functional.linear(weights, torch.eye(2)).movedim(-1, 1) @ v


def three_stages(q, k, v):
    return ah.aggregate_values(ah.masked_softmax(ah.qk_scores(q, k)), v)


@pytest.mark.parametrize(
    ("attend", "message"),
    [
        (
            own_softmax,
            r"(?s)weights = \(q @ k.mT / 2\).softmax\(-1\).*scaled_dot_product_attention",
        ),
        (talking_heads, "its own softmax"),
        (three_stages, r"(?s)return ah.aggregate_values.*scaled_dot_product_attention"),
        (
            lambda *x: functional.scaled_dot_product_attention(*(y.flatten(0, 1) for y in x)),
            "3 dimensions",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_line(attend, message):
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2), Attending(attend))
    before = [set(vars(x)) for x in model.modules()]
    with pytest.raises(NotImplementedError, match=message):
        ah.attach(model, torch.randn(3, 5, 8))
    assert [set(vars(x)) for x in model.modules()] == before


def test_a_softmax_over_experts_is_no_attention():
    class Experts(nn.Linear):
        def forward(self, x):
            return (super().forward(x).softmax(-1)[..., None, :] @ torch.stack([x, -x], -2))[
                ..., 0, :
            ]

    model = nn.Sequential(Experts(8, 2), Experts(8, 2), Attending(ah.attention))
    assert ah.attach(model, torch.randn(3, 5, 8)).layers == ["2"]


def test_bad_examples():
    with pytest.raises(TypeError, match=r"attach\(model, example\)"):
        ah.attach(small_gpt())
    with pytest.raises(TypeError, match="an input is a str"):
        ah.attach(small_gpt(), "text")
    with pytest.raises(TypeError, match=r"does not fit CheckpointedGPT\.forward"):
        ah.attach(small_gpt(), (tokens(),) * 3)
    with pytest.raises(NotImplementedError, match="save needs a transformers model"):
        ah.attach(small_gpt(), tokens()).save("nowhere")


def test_a_module_that_attends_otherwise_than_on_the_example():
    sdpa, x = functional.scaled_dot_product_attention, torch.randn(3, 5, 8)
    model = Attending(sdpa)
    heads = ah.attach(model, x)
    model.attend = own_softmax
    with pytest.raises(RuntimeError, match="made 0 attention calls"), heads.ablate("0.0"):
        model(x)
    model.attend = lambda *qkv: checkpoint(sdpa, *qkv, use_reentrant=True)
    with pytest.raises(NotImplementedError, match="Checkpoint the whole module"):
        model(x)


def test_other_threads_are_left_alone():
    """The other model runs while ours is inside its attention module."""
    ours, other, found = small_gpt(), small_gpt(), []
    expected, heads = other(tokens()), ah.attach(ours, tokens())

    def in_another_thread(*_):
        thread = threading.Thread(target=lambda: found.append(other(tokens())))
        thread.start(), thread.join()

    ours.blocks[1].attention.qkv.register_forward_hook(in_another_thread)
    with heads.ablate("1.0"):
        assert not torch.allclose(ours(tokens()), expected, atol=1e-4)
    assert torch.equal(found[0], expected)


def test_an_interrupt_leaves_nothing_on():
    model, ids = small_gpt(), tokens()
    heads, expected = ah.attach(model, ids), model(ids)

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    with heads.ablate(heads.names, "patch", source=ids):
        hook = model.blocks[1].attention.out.register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(ids)
        assert not torch.overrides.has_torch_function((ids,))
        assert_close(model(ids), expected)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["gpt", "transformer", "peft"])
def test_compiled_models_are_right(name, when):
    case = any_models.case(name)
    eager, heads = attached_copy(case)
    torch.compiler.reset()
    compiled = torch.compile(case.model, backend="aot_eager")
    if when == "before":
        case.run(compiled)
    own = ah.attach(case.model, case.example)
    assert_near(case.run(compiled), case.run(eager))
    with heads.ablate("1.1"), heads.record() as expected:
        step = gradients(eager, case.run(eager))
    with own.ablate("1.1"), own.record() as found:
        assert_same_step(gradients(compiled, case.run(compiled)), step)
    assert_close(found.summary().entropy, expected.summary().entropy)
    assert_near(case.run(compiled), case.run(eager))


def test_one_whole_graph_is_refused():
    model = small_gpt()
    ah.attach(model, tokens())
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(model, backend="eager", fullgraph=True)(tokens())
