"""Caches in `generate`, with their copies, and beside the other tools."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import attnhead_ext as ah
import caches
import models
from models import assert_near

WINDOWED = {"whole": ["0.1", "2.4"], "window": 7, "keep_first": 2}
WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "chunked prefill": {"prefill_chunk_size": 9},
}

each_cache = pytest.mark.parametrize("how", ["full", "int8", "window", "compressed"])


def generated(model, given, **options):
    torch.manual_seed(0)
    return model.generate(**given, **{"max_new_tokens": 24} | options)


def after(model, how, context):
    """A cache that has seen these ids."""
    heads = ah.attach(model)
    if how == "compressed":
        return heads.compress(context, keep=0.5)
    cache = heads.cache(**{"int8": {"dtype": torch.int8}, "window": WINDOWED}.get(how, {}))
    with torch.no_grad():
        model(context, past_key_values=cache)
    return cache


@pytest.fixture
def given():
    return models.batch("none", 90)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("way", WAYS)
def test_generation_gives_the_usual_tokens(kind, side, way):
    model, given = models.small(kind), models.batch(side, 30)
    usual = generated(model, given, **WAYS[way])
    assert torch.equal(
        generated(model, given, past_key_values=ah.attach(model).cache(), **WAYS[way]), usual
    )


@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("way", WAYS)
def test_generation_with_a_window_gives_the_tokens_of_the_masked_reference(model, heads, side, way):
    plain, given = models.small("llama"), models.batch(side, 30)

    def forward(input_ids, attention_mask=None, position_ids=None, **_):
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        hides = caches.outside_the_window(plain, attention_mask, **WINDOWED)
        reference = caches.reference_model(plain, attention_mask, hides)
        return reference(input_ids, position_ids=caches.positions_of(attention_mask))

    slow = models.small("llama")
    slow.forward = forward
    options = {} if way == "chunked prefill" else WAYS[way]
    expected = generated(slow, given, use_cache=False, **options)
    found = generated(model, given, past_key_values=heads.cache(**WINDOWED), **WAYS[way])
    assert torch.equal(found, expected)


@each_cache
@pytest.mark.parametrize("helper", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_that_are_taken_back_leave_no_trace(model, heads, how, helper):
    ids = models.batch("none", 20)["input_ids"][:1].repeat(1, 4)
    cache, given = after(model, how, ids[:, :70]), {"input_ids": ids}
    options = {helper: 5 if helper.endswith("tokens") else models.small("qwen3")}
    expected = generated(model, given, past_key_values=cache.copy(), max_new_tokens=40)
    with pytest.raises(ValueError, match="only the new ids"):
        generated(model, given, past_key_values=cache, **options)
    new = {"input_ids": ids[:, 70:], "attention_mask": torch.ones_like(ids)}
    found = generated(model, new, past_key_values=cache, max_new_tokens=40, **options)
    assert torch.equal(found, expected[:, 70:])


@pytest.mark.parametrize("options", [{}, WINDOWED], ids=["full", "window"])
def test_drafts_on_an_empty_cache(model, heads, options):
    given = {"input_ids": models.batch("none", 20)["input_ids"][:1].repeat(1, 4)}
    plain, drafted = (
        generated(model, given, past_key_values=heads.cache(**options), prompt_lookup_num_tokens=x)
        for x in (None, 5)
    )
    assert torch.equal(drafted, plain)


@each_cache
@pytest.mark.parametrize("way", ["sampling", "beams"])
def test_a_filled_cache_follows_generate_into_beams_and_samples(model, heads, given, how, way):
    cache = after(model, how, given["input_ids"][:, :80])
    options = WAYS[way] | {"output_logits": True, "return_dict_in_generate": True}
    found = generated(model, given, past_key_values=cache.copy(), max_new_tokens=20, **options)
    ids = found.sequences[:, :-1]
    cache.batch_repeat_interleave(2)
    again = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    expected = caches.in_steps(model, cache, again, [29]).unflatten(0, (6, 29))[:, -1]
    rows = found.beam_indices[:, -1] if way == "beams" else slice(None)
    assert_near(found.logits[-1][rows], expected)


def through_a_file(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_cache
@pytest.mark.parametrize("copied", [lambda x: x.copy(), copy.copy, copy.deepcopy, through_a_file])
def test_copies_go_on_by_themselves(model, heads, given, how, copied):
    other = given | {"input_ids": given["input_ids"].flip(0)}
    context, steps = given["input_ids"][:, :53], [1, 30, 1]
    cache = after(model, how, context)
    first, second = copied(cache), copied(cache)
    expected = [
        [caches.in_steps(model, alone, text, [count]) for count in steps]
        for text in (given, other)
        for alone in [after(model, how, context)]
    ]
    for step, count in enumerate(steps):
        for own, text in ((first, 0), (cache, 1), (second, 0)):
            found = caches.in_steps(model, own, (given, other)[text], [count])
            assert_near(found, expected[text][step])
    torch.testing.assert_close(first.kept, cache.kept)


def test_copies_in_threads(model, heads, given):
    cache = after(model, "compressed", given["input_ids"][:, :53])

    def answer(question):
        ids = torch.cat([given["input_ids"][:, :53], torch.full((3, question), question)], 1)
        return model.generate(ids, past_key_values=cache.copy(), max_new_tokens=20)

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(answer, range(2, 40, 5)))
    assert all(map(torch.equal, found, map(answer, range(2, 40, 5))))


@each_cache
def test_a_crop_goes_back_in_time(model, heads, given, how):
    cache = after(model, how, given["input_ids"][:, :60])
    expected = caches.in_steps(model, cache, given, [2])
    cache.crop(-2)
    assert cache.get_seq_length() == 60
    assert_near(caches.in_steps(model, cache, given, [2]), expected)


@each_cache
def test_reset_and_a_choice_of_sequences(model, heads, given, how):
    cache = after(model, how, given["input_ids"][:, :60])
    expected = caches.in_steps(model, cache.copy(), given, [1])
    cache.batch_select_indices(torch.tensor([2, 0]))
    chosen = {name: x[[2, 0]] for name, x in given.items()}
    assert_near(caches.in_steps(model, cache, chosen, [1]), expected[[2, 0]])
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)
    empty = heads.cache(**{"int8": {"dtype": torch.int8}, "window": WINDOWED}.get(how, {}))
    assert_near(*(caches.in_steps(model, x, given, [30]) for x in (cache, empty)))


@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("how", ["full", "window", "compressed"])
def test_tools_see_each_key_at_its_position(model, heads, side, how):
    given = models.batch("none", 90)
    given["attention_mask"][1, : 21 * (side == "left")] = 0
    ids, real = given.values()
    hidden = torch.zeros(3, 2, 90, 90, dtype=torch.bool)
    if how == "compressed":
        cache = heads.compress({name: x[:, :70] for name, x in given.items()}, keep=0.5)
        hidden |= caches.dropped_by(cache, 90)(0)
    else:
        cache = heads.cache(**WINDOWED if how == "window" else {})
        caches.in_steps(model, cache, given, [70])
    if how == "window":
        hidden |= caches.outside_the_window(model, real, **WINDOWED)(0)
    positions = caches.positions_of(real)
    # The first layer's scores do not depend on what the cache has dropped.
    usual = models.small("llama")(**given, position_ids=positions, output_attentions=True)
    pattern = usual.attentions[0].detach().masked_fill(hidden.repeat_interleave(3, 1), 0)[:, :, 70:]
    pattern /= pattern.sum(-1, keepdim=True)

    expected = caches.in_steps(model, cache.copy(), given, [20])
    with torch.no_grad(), heads.record(stats=["entropy", "key_max"]) as recording:
        found = model(
            ids[:, 70:], real, positions[:, 70:], past_key_values=cache, output_attentions=True
        )
    assert_near(found.logits.flatten(0, 1), expected)
    assert_near(found.attentions[0], pattern)
    assert_near(recording.stats(0).key_max, pattern.amax(2))
    assert_near(recording.stats(0).entropy[..., 70:], torch.special.entr(pattern).sum(-1))


@pytest.mark.parametrize("change", ["zero", "mean"])
def test_ablation_goes_with_the_cache(model, heads, given, change):
    options = {"source": given["input_ids"]} if change == "mean" else {}
    with heads.ablate(["0.1", "2.3"], change, **options):
        expected = generated(model, given)
        assert torch.equal(generated(model, given, past_key_values=heads.cache()), expected)
    assert not torch.equal(generated(model, given), expected)


@each_cache
def test_in_and_out_of_inference_mode(model, heads, given, how):
    context = given["input_ids"][:, :60]
    expected = caches.in_steps(model, after(model, how, context), given, [1, 20])
    with torch.inference_mode():
        cache = after(model, how, context)
    assert_near(caches.in_steps(model, cache, given, [1, 20]), expected)


@each_cache
def test_a_compiled_model(model, heads, given, how):
    cache = after(model, how, given["input_ids"][:, :60])
    expected = caches.in_steps(model, cache.copy(), given, [5, 1, 1])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    assert_near(caches.in_steps(compiled, cache, given, [5, 1, 1]), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_autocast(kind, given):
    model = models.small(kind)
    exact, heads = models.real_logits(model, given), ah.attach(model)
    with torch.autocast("cpu", torch.bfloat16):
        usual = models.real_logits(model, given)
        cache = heads.compress(given["input_ids"][:, :60], keep=1)
        found = caches.in_steps(model, cache, given, [29, 1])
    exact, usual = (x.unflatten(0, (3, 90))[:, 60:].flatten(0, 1) for x in (exact, usual))
    assert (found - exact).norm() < 2 * (usual - exact).norm()


def test_a_model_with_adapters(given):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(models.small("llama"), config).eval()
    usual = generated(model, given)
    cache = ah.attach(model).compress(given["input_ids"][:, :60], keep=1)
    assert torch.equal(generated(model, given, past_key_values=cache), usual)
