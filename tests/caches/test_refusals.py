"""What a cache cannot do, it says."""

import pytest
import torch

import any_models
import attnhead_ext as ah
import caches
import models

GIVEN = models.batch("none", 90)
IDS = GIVEN["input_ids"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 8}, "need whole"),
        ({"keep_first": 0}, "need whole"),
        ({"whole": [], "window": 0}, "window"),
        ({"whole": [], "window": 2.5}, "window"),
        ({"whole": [], "keep_first": -1}, "keep_first"),
        ({"whole": ["7.0"]}, r"7\.0"),
        ({"dtype": torch.float16}, r"must be torch\.int8"),
    ],
    ids=str,
)
def test_bad_arguments_of_cache(heads, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        heads.cache(**options)


@pytest.mark.parametrize("keep", [0, -0.5, 1.01, 25, float("nan"), "half"])
def test_keep_is_a_share(heads, keep):
    with pytest.raises((ValueError, TypeError), match="keep"):
        heads.compress(IDS, keep)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ("some text", "tokenizer"),
        (IDS[0], r"\[batch, tokens\]"),
        (IDS[:, :0], r"\[batch, tokens\]"),
        (IDS.float(), "input_ids"),
        (GIVEN | {"labels": IDS}, "labels"),
        (GIVEN | {"attention_mask": IDS[:, :5]}, "attention_mask"),
        (torch.ones(1, 2048, dtype=torch.long), "room"),
    ],
    ids=range(7),
)
def test_bad_contexts(heads, context, message):
    with pytest.raises((ValueError, TypeError), match=message):
        heads.compress(context)


@pytest.mark.parametrize("kind", ["bert", "t5", "vit"])
def test_a_model_that_is_no_decoder(kind):
    with pytest.raises(NotImplementedError, match="needs a decoder"):
        ah.attach(models.small(kind)).cache()


def test_a_model_of_ones_own():
    with pytest.raises(NotImplementedError, match="needs a transformers model"):
        ah.attach(any_models.small_gpt(), any_models.tokens()).cache()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_a_model_that_has_left_our_back_end(kind, backend):
    heads = ah.attach(model := models.small(kind))
    cache = heads.compress(IDS[:, :60])
    expected = caches.in_steps(model, cache.copy(), GIVEN, [5])
    model.set_attn_implementation(backend)
    for call in (heads.cache, lambda: caches.in_steps(model, cache, GIVEN, [5])):
        with pytest.raises(RuntimeError, match="attach"):
            call()
    ah.attach(model)
    assert torch.equal(caches.in_steps(model, cache, GIVEN, [5]), expected)


@pytest.mark.parametrize("how", ["compressed", "window", "sliding layers"])
def test_a_crop_into_dropped_tokens(how):
    heads = ah.attach(model := models.small("mistral" if how == "sliding layers" else "llama"))
    cache = heads.cache(whole=[], window=5) if how == "window" else heads.cache()
    caches.in_steps(model, cache, GIVEN, [80])
    cache = heads.compress(IDS[:, :80], 0.25) if how == "compressed" else cache
    with pytest.raises(ValueError, match="has dropped"):
        cache.crop(-30)
    with pytest.raises(ValueError, match="minus the number"):
        cache.crop(30)
    assert cache.get_seq_length() == 80


@pytest.mark.parametrize("tokens", [5, 60])
def test_generate_needs_the_context_and_more(model, heads, tokens):
    with pytest.raises(ValueError, match="at least one more"):
        model.generate(
            IDS[:, :tokens], past_key_values=heads.compress(IDS[:, :60]), max_new_tokens=2
        )


def test_a_model_that_has_changed(model, heads):
    cache = heads.compress(IDS[:, :60])
    with pytest.raises(ValueError, match="has 3 sequences"):
        model(IDS[:2, 60:], past_key_values=cache)
    with pytest.raises(ValueError, match="float64"):
        model.double()(IDS[:, 60:], past_key_values=cache)
    heads.prune(["0.1"])
    with pytest.raises(ValueError, match="after pruning"):
        model.float()(IDS[:, 60:], past_key_values=cache)
    assert cache.get_seq_length() == 60


def test_a_call_that_stopped_halfway(model, heads):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = heads.compress(IDS[:, :60])
    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(IDS[:, 60:70], past_key_values=cache)
    with pytest.raises(RuntimeError, match="stopped halfway"):
        model(IDS[:, 70:], past_key_values=cache)


@pytest.mark.parametrize("trained", ["q_proj", "k_proj", "v_proj"])
def test_there_is_no_gradient(model, heads, trained):
    model.requires_grad_(False)
    getattr(model.model.layers[2].self_attn, trained).requires_grad_()
    model.lm_head.requires_grad_()
    logits = model(IDS, past_key_values=heads.cache()).logits
    with pytest.raises((RuntimeError, NotImplementedError), match="no derivatives"):
        logits.sum().backward()


def test_dropout():
    heads = ah.attach(model := models.small("gpt2").train())
    with pytest.raises(NotImplementedError, match="eval mode"):
        model(IDS, past_key_values=heads.cache())
