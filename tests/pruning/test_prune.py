"""Pruning equals zero ablation, or is refused."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as torch_prune

import any_models
import attnhead_ext as ah
import models
from models import assert_near
from pruning import FOUND_KINDS, KINDS, LAYER_0, cuts, in_every_stack, logits_of, pruned


@cuts
@pytest.mark.parametrize("kind", KINDS)
def test_pruning_equals_zero_ablation(kind, cut):
    model, whole = pruned(kind, cut), models.small(kind)
    names = in_every_stack(whole, cut[0] + cut[1])
    given, heads = models.inputs(model, "left"), ah.attach(model)
    assert heads.names == [name for name in ah.attach(whole).names if name not in names]
    assert model.num_parameters() <= whole.num_parameters() - len(names) * 2 * 48 * 8
    logits = models.real_logits(model, given)
    logits.sum().backward()
    prompt = {name: x for name, x in given.items() if not name.startswith("decoder_")}
    with ah.attach(whole).ablate(names):
        assert_near(logits, models.real_logits(whole, given))
        for options in [{}, {"cache_implementation": "static"}, {"num_beams": 2}]:
            if model.can_generate():
                pair = (m.generate(**prompt, max_new_tokens=6, **options) for m in (model, whole))
                assert torch.equal(*pair)
        if model.main_input_name == "input_ids" and kind != "clip":
            found, expected = (x.scan(length=9).entropy for x in (heads, ah.attach(whole)))
            assert found.isnan().sum() == len(names)
            assert_near(found[~found.isnan()], expected[~found.isnan()])


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_uneven_groups_in_a_graph(way):
    model, given = pruned("llama"), models.batch() | {"use_cache": False}
    expected = model(**given).logits
    torch.compiler.reset()
    with torch.no_grad():
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
        traced = torch.export.export(model, (), given).module() if way == "exported" else traced
        assert_near(traced(**given).logits, expected)
    weight = model.model.layers[1].self_attn.k_proj.weight
    logits = (traced(**given).logits, expected)
    assert_near(*(torch.autograd.grad(x.square().sum(), weight)[0] for x in logits))


def test_a_kv_head_goes_with_its_group_and_so_does_its_cache():
    cache = pruned("llama")(**models.batch()).past_key_values
    assert [layer.keys.shape[1] for layer in cache.layers] == [1, 2, 2]


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_a_pruned_model_runs_detached_unless_its_groups_are_uneven(kind):
    model, given = pruned(kind, [[*LAYER_0, "1.0", "1.3"]]), models.batch("right")
    expected = models.real_logits(model, given)
    ah.attach(model).detach()
    assert_near(models.real_logits(model, given), expected)
    assert len(ah.attach(model).names) == 10
    if kind == "llama":
        ah.attach(model).prune(["2.0", "2.1"])
        with pytest.raises(RuntimeError, match="uneven groups"):
            ah.attach(model).detach()
        model.set_attn_implementation("sdpa")
        with pytest.raises(RuntimeError, match="uneven groups"):
            model(**given)


def test_a_wrapped_projection_is_refused():
    model = models.small("llama")
    attention = model.model.layers[2].self_attn
    attention.v_proj = torch.nn.Sequential(attention.v_proj)
    with pytest.raises(NotImplementedError, match="merge adapters"):
        ah.attach(model).prune(["0.0", "2.0"])
    assert len(ah.attach(model).names) == 18


def test_a_static_cache_is_sized_for_the_heads_that_are_left():
    whole, given = models.small("llama"), models.batch("left")
    options = {"max_new_tokens": 4, "cache_implementation": "static", "prefill_chunk_size": 4}
    with ah.attach(whole).ablate(LAYER_0[:3]):
        expected = whole.generate(**given, **options)
    assert torch.equal(pruned("llama", [LAYER_0[:3]]).generate(**given, **options), expected)


@cuts
@pytest.mark.parametrize("kind", ["phi3", "gpt_neox"])
def test_a_narrowed_model_with_our_cache_and_with_patterns(kind, cut):
    model, given = pruned(kind, cut), models.batch("left")
    heads, options = ah.attach(model), {"max_new_tokens": 5}
    expected = model.generate(**given, **options)
    assert torch.equal(model.generate(**given, **options, past_key_values=heads.cache()), expected)
    with heads.record("2.5") as recording:
        assert torch.equal(
            model.generate(**given, **options, past_key_values=heads.cache()), expected
        )
    patterns = model(**given, output_attentions=True).attentions[2]
    assert_near(recording.pattern("2.5")[0, :14, :14], patterns[0, -1])


@pytest.mark.parametrize("kind", FOUND_KINDS)
def test_a_narrowed_model_runs_copied_and_detached(kind):
    expected = logits_of(model := pruned(kind), "right")
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of(same, "right"), expected)
        ah.attach(same).detach()
        assert_near(logits_of(same, "right"), expected)
        assert ah.attach(same).names == ah.attach(model).names


@pytest.mark.parametrize("kind", ["t5", "phi3"])
def test_a_narrowed_model_trains_checkpointed_and_compiled(kind):
    def step(model):
        torch.manual_seed(0)
        return any_models.gradients(model, logits_of(model))

    expected = step(model := pruned(kind).train())
    model.gradient_checkpointing_enable()
    any_models.assert_same_step(step(model), expected)
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), backend="aot_eager", fullgraph=True)
    assert_near(logits_of(compiled), logits_of(model))


def first_heads(heads):
    """All of layer 0's, and one of the last layer's."""
    return [x for x in heads.names if x.startswith("0.")] + heads.names[-2:-1]


@pytest.mark.parametrize("name", [x for x in any_models.CASES if x != "peft"])
def test_any_model_is_pruned_and_restored_from_its_state(name):
    (model, example, run, _), new = any_models.case(name), any_models.case(name).model
    heads, size = ah.attach(model.eval(), example), sum(map(torch.numel, model.parameters()))
    with heads.ablate(names := first_heads(heads)):
        expected = run(model)
    for some in (names[:1], names[1:]):
        heads.prune(some)
    assert sum(map(torch.numel, model.parameters())) < size
    assert_near(run(model), expected)
    with torch.no_grad(), heads.record() as recording:
        assert_near(run(model), expected)
    assert recording.summary().entropy.isfinite().sum() == len(heads.names)

    restored = ah.attach(new.eval(), example)
    for parameter in new.parameters():
        parameter.data.normal_()
    new.load_state_dict(model.state_dict())
    assert restored.names == heads.names
    assert_near(run(new), expected)
    restored.detach()
    assert_near(run(new), expected)
    assert ah.attach(new, example).names == heads.names


class Odd(nn.Module):
    """Two KV heads, dims before heads, and one projection that also feeds something else."""

    def __init__(self, attend, extra=lambda q, v: 0, norm=None):
        super().__init__()
        self.project, self.mix = nn.Linear(8, 12 + 6 + 6 + 5), nn.Linear(12 + 5, 8)
        self.attend, self.extra, self.norm = attend, extra, norm or nn.Identity()

    def forward(self, x):
        q, k, v, other = self.project(x).split([12, 6, 6, 5], -1)
        q, k, v = (y.unflatten(-1, (3, -1)).permute(0, 3, 1, 2) for y in (self.norm(q), k, v))
        out = self.attend(q, k, v).permute(0, 2, 3, 1).flatten(2)
        return self.mix(torch.cat([other.relu(), out], -1)) + self.extra(q, v)


def torchs(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def ours(q, k, v):
    return ah.attention(q, k, v, alibi_slopes=torch.arange(4.0))


@pytest.mark.parametrize("attend", [torchs, ours])
def test_the_features_of_an_odd_layout_are_found(attend):
    model, x = Odd(attend), torch.randn(2, 5, 8)
    heads = ah.attach(model, x)
    with heads.ablate(["0.0", "0.1", "0.3"]):
        expected = model(x)
    heads.prune(["0.3"])
    assert len(heads.importance(x, loss=lambda y, _: y.sum((1, 2))).top(9)) == 3
    heads.prune(["0.0", "0.1"])
    assert (model.project.weight.shape, model.mix.weight.shape) == ((3 * 3 + 5, 8), (8, 3 + 5))
    assert_near(model(x), expected)


def test_layers_that_are_cut_and_narrowed_in_one_call():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = models.small("llama"), any_models.small_gpt()

        def forward(self, tokens):
            return self.first(tokens).logits + self.second(tokens)

    heads = ah.attach(model := Both(), tokens := any_models.tokens())
    with heads.ablate(names := [*LAYER_0, "1.2", "4.1"]):
        expected = model(tokens)
    heads.prune(names)
    assert_near(model(tokens), expected)


def test_torchs_module_and_a_narrowed_layer_in_one_call():
    class Pooled(nn.Module):
        """As SigLIP is, whose last layer is torch's module."""

        def __init__(self):
            super().__init__()
            self.body, self.pool = Odd(torchs), nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            x = self.body(x)
            return self.pool(x[:, :1], x, x)[0]

    heads = ah.attach(model := Pooled(), x := torch.randn(2, 5, 8))
    with heads.ablate(names := ["0.1", "1.0"]):
        expected = model(x)
    heads.prune(names)
    assert (model.body.mix.weight.shape, model.pool.out_proj.weight.shape) == ((8, 9 + 5), (8, 4))
    assert_near(model(x), expected)


def test_a_layer_that_runs_at_several_depths():
    heads = ah.attach(model := models.small("albert"))
    with heads.ablate("0.2"):
        expected = logits_of(model)
    heads.prune("0.2")
    assert_near(logits_of(model), expected)


def assert_refused(heads, model, run, message, names=("0.0", "0.1")):
    before, out, left = dict(model.state_dict(keep_vars=True)), run(model), heads.names
    kinds = [type(x) for x in model.modules()]
    with pytest.raises(NotImplementedError, match=message):
        heads.prune(names)
    assert [*map(id, model.state_dict(keep_vars=True).values())] == [*map(id, before.values())]
    assert ([type(x) for x in model.modules()], heads.names) == (kinds, left)
    assert torch.equal(run(model), out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": nn.LayerNorm(12)}, "as where a norm spans them all"),
        ({"extra": lambda q, v: v.sum()}, "would not equal zero ablation"),
    ],
)
def test_what_would_not_equal_ablation_is_refused(options, message):
    model, x = Odd(torchs, **options), torch.randn(2, 5, 8)
    assert_refused(ah.attach(model, x), model, lambda model: model(x), message)


def test_a_small_leak_is_refused_in_16_bits_too():
    model, x = (
        Odd(torchs, lambda q, v: 0.002 * v.sum((1, 3))[..., None]).bfloat16(),
        torch.randn(2, 5, 8).bfloat16(),
    )
    assert_refused(ah.attach(model, x), model, lambda model: model(x), "something else reads")


def test_adapters_on_a_projection_are_refused():
    import peft

    model = peft.get_peft_model(models.small("phi3"), peft.LoraConfig(target_modules=["o_proj"]))
    assert_refused(ah.attach(model), model, logits_of, "merge adapters")


def test_an_empty_layer_of_gpt2_with_cross_attention():
    heads = ah.attach(model := models.small("gpt2", add_cross_attention=True))
    with heads.ablate(LAYER_0):
        expected = logits_of(model)
    heads.prune(LAYER_0)
    assert_near(logits_of(model), expected)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_a_model_that_is_pruned_in_inference_mode_trains(kind):
    heads = ah.attach(model := models.small(kind))
    with torch.inference_mode():
        heads.prune("0.1")
    logits_of(model).sum().backward()
    assert model.model.layers[0].self_attn.o_proj.weight.grad.any()


def test_a_family_whose_norm_spans_the_heads_is_refused():
    model = models.small("olmo2")
    assert_refused(ah.attach(model), model, logits_of, "a norm spans them all")


@pytest.mark.parametrize(
    "change",
    [lambda x: torch_prune.l1_unstructured(x, "weight", 0.3), parametrizations.weight_norm],
)
@pytest.mark.parametrize(
    ("name", "path"), [("llama", "o_proj"), ("phi3", "o_proj"), ("transformer", "out_proj")]
)
def test_a_reparametrised_projection_is_refused(name, path, change):
    model, _, run, _ = (
        any_models.case(name) if name == "transformer" else (models.small(name), 0, logits_of, 0)
    )
    heads = ah.attach(model)
    change(model.get_submodule(f"{heads.layers[2]}.{path}"))
    assert_refused(heads, model, run, "parametrization|merge adapters", ["0.0", "2.0"])


@pytest.mark.parametrize(
    ("share", "even", "expected"),
    [
        (0.2, False, ["0.0", "1.0", "2.0"]),
        (0.3, True, []),  # one head of six would leave unequal groups
        (1 / 3, True, ["0.0", "1.0", "2.0", "0.3", "1.3", "2.3"]),
        (0.5, True, [f"{layer}.{head}" for head in range(3) for layer in range(3)]),
    ],
)
def test_weakest(share, even, expected):
    table = torch.arange(6.0) + torch.arange(3)[:, None] / 10
    assert ah.attach(models.small("llama")).weakest(table, share, even=even) == expected


def test_weakest_thins_groups_or_drops_them_whichever_loses_less():
    heads = ah.attach(models.small("llama", num_attention_heads=4))
    for row, expected in (([1, 9, 1, 9], "02"), ([9, 9, 1, 1], "23")):
        names = heads.weakest(torch.tensor([row] * 3), 0.5, even=True)
        assert sorted(names) == [f"{layer}.{head}" for layer in range(3) for head in expected]


def test_weakest_refuses_a_table_that_does_not_fit():
    heads, table = ah.attach(pruned("gpt2")), torch.ones(3, 6)
    assert len(heads.weakest(table, 1)) == len(heads.names)
    for given, share, even, message in (
        (table[:2], 0.5, False, "must have this model's"),
        (table, 50, False, "between 0 and 1"),
        (table * torch.nan, 0.5, False, "no value for head 0.0"),
        (table, 0.5, True, "as many heads left"),
    ):
        with pytest.raises(ValueError, match=message):
            heads.weakest(given, share, even=even)
