"""What is found by running a model or is stated by its arguments, and the checks on both."""

import copy
import inspect
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import attnhead_ext as ah
import models
from any_models import small_gpt, tokens
from attnhead_ext.capture import find_layers
from models import assert_near


class ByTorch(LlamaAttention):
    def forward(self, hidden_states, **_):
        q = self.q_proj(hidden_states).unflatten(-1, (6, -1)).transpose(1, 2)
        out = scaled_dot_product_attention(q, q, q, is_causal=True)
        return self.o_proj(out.transpose(1, 2).flatten(2)), None


class Unmarked(nn.Module):
    """It calls the back end, and has nothing that shows it."""

    num_heads = 6

    def forward(self, x):
        q = x.unflatten(-1, (6, -1)).transpose(1, 2)
        return ALL_ATTENTION_FUNCTIONS["attnhead"](self, q, q, q, None)[0].flatten(2)


def test_a_layer_that_does_not_call_the_back_end_is_refused_until_an_example_shows_how_it_attends():
    model = models.small("llama")
    model.model.layers[1].self_attn.__class__ = ByTorch
    zeroed, heads = copy.deepcopy(model), ah.attach(model)
    with pytest.raises(NotImplementedError, match="ByTorch ran without"), heads.ablate("1.2"):
        model(tokens())
    zeroed.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    assert len(ah.attach(model, tokens()).layers) == len(ah.attach(model).layers) == 3
    with heads.ablate("1.2"):
        assert_near(model(tokens()).logits, zeroed(tokens()).logits)


def test_a_layer_that_nothing_shows_is_found_once_it_has_run():
    model = models.small("llama")
    model.model.layers[0].mlp = Unmarked()
    heads = ah.attach(model)
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp attends too"), heads.record():
        model(tokens())
    with ah.attach(model).record() as recording:
        model(tokens())
    assert recording.summary().entropy.isfinite().sum() == 24


@pytest.mark.parametrize("kind", ["llama4_text", "doge", "layoutlm", "siglip", "mllama", "sam3"])
def test_the_layers_are_those_whose_code_names_the_back_ends(kind):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    expected = [
        path
        for path, module in model.named_modules()
        if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names
    ]
    assert [*find_layers(model)] == expected != []


class Flexible(nn.Linear):
    def __init__(self, attend):
        super().__init__(8, 96)
        self.attend = attend

    def forward(self, x):
        q, k, v = super().forward(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 7, 7, "cpu")
        out, extras = self.attend(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
        return torch.cat([out, extras.lse[..., None]], -1)


@pytest.mark.parametrize("wrap", [lambda x: x, torch.compile], ids=["plain", "compiled"])
@torch.no_grad()
def test_torchs_flex_attention_is_found(wrap):
    model, x = Flexible(flex_attention), torch.randn(3, 7, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = model(x)
    model.attend = wrap(flex_attention)
    heads = ah.attach(model, x)
    assert (heads.names, heads.kinds) == (["0.0", "0.1"], ["decoder"])
    expected[:, 1, :, :-1] = 0
    with heads.ablate("0.1"):
        assert_close(model(x), expected)


def test_flex_attention_in_several_threads_leaves_the_compiler_on():
    def run(_):
        with torch.no_grad():
            return model(x)

    model, x, graphs = Flexible(flex_attention).requires_grad_(False), torch.randn(3, 7, 8), []
    ah.attach(model, x)
    with ThreadPoolExecutor(3) as pool:
        assert_close([*pool.map(run, range(30))], [model(x)] * 30)
    torch.compile(lambda y: y + 1, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert graphs


@dataclass
class Memory:
    keys: list = field(default_factory=list)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(models.VOCABULARY, 24), nn.Linear(8, 8)
        self.qkv, self.steps, self.memory = nn.Linear(24, 24), 0, Memory()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        out = self.out(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        self.steps, self.latest = self.steps + 1, out
        self.memory.keys.append(ids)
        self.total += out.detach().sum((0, 1))
        return out + self.steps


@pytest.mark.parametrize("has_run", [False, True])
def test_our_own_runs_leave_no_trace_in_a_module(has_run):
    def state():
        latest = vars(model).get("latest")
        return model.steps, [*map(id, model.memory.keys)], model.total.tolist(), id(latest)

    def metric(*_):
        return model.latest.sum((1, 2))

    model, ids = Remembering(), tokens()
    if has_run:
        model(ids)
    before, heads = state(), ah.attach(model, ids)
    for use in (
        heads.scan,
        lambda: heads.ablate("0.0", "mean", source=ids),
        lambda: heads.importance(ids, loss=metric),
        lambda: heads.effects(ids, ids.flip(0), metric),
        lambda: heads.prune("0.1"),
    ):
        assert state() == before
        use()
    assert (state(), heads.names) == (before, ["0.0"])


def test_each_run_of_a_sweep_starts_from_the_same_state():
    heads = ah.attach(Remembering(), ids := tokens())
    assert not heads.effects(ids, ids, lambda out, _: out.sum((1, 2))).any()


def set_up(model, how):
    if how == "weight":
        model.out.weight.data *= 2
    elif how == "module":
        model.after.append(nn.Tanh())
    elif how == "hook":
        model.out.register_forward_hook(lambda _, __, out: 2 * out)
    else:
        model.factor, model.function = 2, torch.sin


class SetsItselfUp(Remembering):
    def __init__(self, how):
        super().__init__()
        self.how, self.is_ready, self.after, self.function = how, False, nn.Sequential(), None
        self.lazy = nn.LazyLinear(8, bias=False) if how == "lazy" else None
        self.register_buffer("unset", torch.tensor(torch.nan).expand(3))

    def forward(self, ids):
        if not self.is_ready:
            self.is_ready = set_up(self, self.how) or True
        out = self.after(super().forward(ids) - self.steps)
        out = out if self.function is None else self.function(out * self.factor)
        return out if self.lazy is None else out + 0 * self.lazy(out)


@pytest.mark.parametrize("how", ["weight", "module", "hook", "function", "lazy"])
def test_a_model_that_sets_itself_up_in_its_first_run(how):
    torch.manual_seed(0)
    model = SetsItselfUp(how)
    torch.manual_seed(0)
    expected = SetsItselfUp(how)(tokens())
    ah.attach(model, tokens()).scan()
    assert_near(model(tokens()), expected)


def test_another_threads_run_is_not_undone():
    def loss(out, _):
        (thread := threading.Thread(target=model, args=[other])).start(), thread.join()
        return out.sum((1, 2))

    model, other = Remembering(), tokens(3)
    ah.attach(model, tokens()).importance(tokens(), loss=loss)
    assert model.memory.keys[-1] is other


def test_a_shallow_copy_generates_and_loads_for_itself():
    ah.attach(model := models.small("llama"))
    other, before = copy.copy(model), model.lm_head.weight.clone()
    other._modules = other._modules | {"lm_head": nn.Linear(48, models.VOCABULARY, bias=False)}
    other.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    other.load_state_dict(other.state_dict() | {"lm_head.weight": 0 * before})
    assert torch.equal(model.lm_head.weight, before)
    assert other.generate(tokens()).shape[1] == 16
    assert (model.generate.__name__, model.generate.__self__) == ("generate", model)


def test_a_models_own_ways_of_loading():
    class Lenient(type(small_gpt())):
        def load_state_dict(self, state, *, strict=False):
            return super().load_state_dict(state, strict)

    ah.attach(source := small_gpt(), tokens()).prune("0.1")
    state, model = source.state_dict() | {"norm.old": torch.ones(1)}, small_gpt()
    model.norm.register_load_state_dict_pre_hook(lambda _, own, *__: own.pop("norm.old") and None)
    for own in (small_gpt(Lenient), model):
        heads = ah.attach(own, tokens())
        own.load_state_dict(state)
        assert len(heads.names) == 17


@torch.no_grad()
def test_effects_with_a_module_that_stores_elsewhere():
    class Storing(LlamaMLP):
        def forward(self, x):
            stored.append(super().forward(x))
            return stored[-1]

    def metric(*_):
        return stored[-1].sum((1, 2))

    model, inputs, stored = models.small("llama"), tokens(), []
    model.model.layers[1].mlp.__class__ = Storing
    heads, source = ah.attach(model), inputs.index_fill(1, torch.tensor(6), 3)
    found, usual = heads.effects(inputs, source, metric), metric(model(inputs))
    for name in heads.names:
        with heads.ablate(name, "patch", source=source):
            assert_close(found[name], (metric(model(inputs)) - usual).mean())


REPEATING = tokens(5)[:1].repeat(1, 3)


@pytest.mark.parametrize("way", [{"use_cache": False}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_positions_are_the_prompts_however_generate_goes_on(way):
    model = models.small("llama")
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    with (heads := ah.attach(model)).ablate(heads.names, positions=[-1]):
        found, expected = (model.generate(REPEATING, **options, **x).logits for x in (way, {}))
    assert_near(torch.cat(found), torch.cat(expected))


def test_chunks_that_no_generate_has_stated_are_refused():
    heads = ah.attach((model := models.small("llama")).model)
    with (
        pytest.raises(NotImplementedError, match="whole prompt"),
        heads.ablate("0.0", positions=[-1]),
    ):
        model.generate(tokens(), max_new_tokens=2, prefill_chunk_size=4)


def test_a_recording_with_drafts_gives_only_its_summary():
    heads = ah.attach(model := models.small("llama"))
    with heads.record() as recording:
        written = model.generate(REPEATING, max_new_tokens=5, prompt_lookup_num_tokens=3)
        with pytest.raises(NotImplementedError, match="with drafts"):
            recording.stats("0.0")
        assert recording.summary().entropy.isfinite().all()
        model(written)
    assert recording.stats("0.0").key_mass.isfinite().all()


def test_our_cache_needs_a_generate_that_says_what_it_was_given():
    model = models.small("llama")
    cache = ah.attach(model.model).compress(tokens())
    with pytest.raises(RuntimeError, match="Attach the model that generates"):
        model.generate(tokens(), past_key_values=cache, max_new_tokens=2)
    ah.attach(model)
    with pytest.raises(ValueError, match="use_cache is False"):
        model.generate(tokens(20), past_key_values=cache, max_new_tokens=2, use_cache=False)
    assert cache.get_seq_length() == 14
