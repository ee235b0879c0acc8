"""Uses of an attached model in which a wrong number could pass without an error."""

import copy
import io
import threading

import pytest
import torch
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaAttention

import attnhead_ext as ah
import models
from any_models import small_gpt, tokens
from models import assert_near


def test_a_subclass_that_hands_on_is_a_layer():
    class Logged(LlamaAttention):
        def forward(self, *arguments, **options):
            return super().forward(*arguments, **options)

    model, plain = models.small("llama"), models.small("llama")
    model.model.layers[1].self_attn.__class__ = Logged
    with ah.attach(model).ablate("1.2"), ah.attach(plain).ablate("1.2"):
        assert_close(model(tokens()).logits, plain(tokens()).logits)


def test_a_configuration_that_is_not_causal_makes_encoders():
    assert set(ah.attach(models.small("llama", is_causal=False)).kinds) == {"encoder"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_effects_with_hooks_that_store_and_steer(dtype):
    model, inputs, stored = models.small("llama", dtype=dtype), tokens(), []
    source = inputs.index_fill(1, torch.tensor(6), 3)

    def steer(_, __, out):
        return out + 0.05 * (torch.arange(out.shape[1]) == 1)[:, None].to(out)

    def metric(*_):
        return stored[-1][:, -1].float().sum(-1)

    model.model.layers[1].mlp.register_forward_hook(steer)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: stored.append(out))
    heads = ah.attach(model)
    found, usual = heads.effects(inputs, source, metric), metric(model(inputs))
    for name in heads.names:
        with heads.ablate(name, "patch", source=source):
            assert_close(found[name].float(), (metric(model(inputs)) - usual).mean())


def test_too_many_steps_are_refused():
    heads = ah.attach(models.small("llama"))
    with pytest.raises(ValueError, match="steps must be at most 1,024"):
        heads.effects(tokens(), tokens(), lambda *_: 0, method="integrated", steps=10**10)


def test_statistics_are_of_a_patched_pattern():
    model, inputs = models.small("llama"), models.batch("right")
    source, heads = inputs | {"input_ids": inputs["input_ids"].flip(1)}, ah.attach(model)
    wanted = ["entropy", "argmax", "key_mass", "key_max", "target_mass"]
    options = {"stats": wanted, "targets": torch.arange(inputs["input_ids"].shape[1]) // 2}
    with heads.record(**options) as on_source:
        model(**source)
    with (
        heads.ablate("1.2", "patch", source=source, site="pattern"),
        heads.record(**options) as patched,
    ):
        model(**inputs)
    for name in wanted:
        found, expected = (getattr(x.stats("1.2"), name) for x in (patched, on_source))
        assert_close(found, expected, equal_nan=True, rtol=0, atol=1e-4)
    assert not torch.equal(patched.stats("1.3").argmax, on_source.stats("1.3").argmax)


@pytest.mark.parametrize("kind", [torch.nn.MultiheadAttention, ah.MultiheadAttention])
def test_multihead_attention_returns_the_ablated_weights(kind):
    module, x = kind(8, 2, batch_first=True), torch.randn(2, 5, 8)
    heads, (_, usual) = ah.attach(module), module(x, x, x, average_attn_weights=False)
    for site, weight in (("q", 1 / 5), ("pattern", 0)):
        with heads.ablate("0.1", site=site):
            _, weights = module(x, x, x, average_attn_weights=False)
        assert_close(weights, torch.stack([usual[:, 0], torch.full((2, 5, 5), weight * 1.0)], 1))


def test_another_thread_is_untouched_by_logit_attribution():
    model, other, found = models.small("llama"), tokens(5), []
    heads, expected = ah.attach(model), model(other).logits
    usual = heads.logit_attribution(tokens(), 3)

    def run_elsewhere(*_):
        if threading.current_thread() is threading.main_thread():
            (thread := threading.Thread(target=lambda: found.append(model(other).logits))).start()
            thread.join()

    model.model.layers[1].register_forward_hook(run_elsewhere)
    assert_close(heads.logit_attribution(tokens(), 3), usual)
    assert_near(found[0], expected)


def test_a_pickle_has_no_example_and_a_copy_has():
    model, example, file = small_gpt(), tokens(), io.BytesIO()
    names = ah.attach(model, example).names
    torch.save(model, file)
    assert example.numpy().tobytes() not in file.getvalue()
    ah.attach(copy.deepcopy(model)).prune("0.0")

    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert ah.attach(opened).names == names
    for needs_example in (ah.attach(opened).scan, lambda: ah.attach(opened).prune("0.0")):
        with pytest.raises(NotImplementedError, match=r"attach\(model, example\)"):
            needs_example()
    ah.attach(opened, example).prune("0.0")


@pytest.mark.parametrize("cache", ["dynamic", "static", "ours"])
def test_rows_that_beam_search_has_mixed_are_refused(cache):
    model = models.small("llama")
    heads = ah.attach(model)

    def generate(**options):
        own = (
            {"past_key_values": heads.cache()}
            if cache == "ours"
            else {"cache_implementation": cache}
        )
        return model.generate(tokens(), min_new_tokens=8, max_new_tokens=8, **own, **options)

    with heads.record("0.1") as recording:
        generate(num_beams=3)
        for read in (recording.pattern, recording.stats):
            with pytest.raises(NotImplementedError, match="as in beam search"):
                read("0.1")
        assert recording.summary().entropy.isfinite().all()
        written = generate(do_sample=True, num_return_sequences=3)
        found = recording.pattern("0.1")
        model(written[:, :-1])
    assert_near(found, recording.pattern("0.1"))
