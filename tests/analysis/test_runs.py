"""Which run, example and token a call belongs to: checkpoints, depths, hidden runs and views."""

import copy
import json
import pickle
import threading

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnhead_ext as ah
import models
from any_models import assert_same_step, gradients, small_gpt, tokens
from attnhead_ext.cli import main
from models import assert_near


def test_whisper_stays_ablated_when_it_times_its_tokens():
    model = models.pretrained("openai/whisper-tiny")
    zeroed = copy.deepcopy(model)
    sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    zeroed.model.decoder.layers[1].encoder_attn.out_proj.weight.data.zero_()
    options = {"max_new_tokens": 3, "language": "en", "return_token_timestamps": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    heads = ah.attach(model)
    layer = heads.layers.index("model.decoder.layers.1.encoder_attn")
    with heads.ablate([f"{layer}.{x}" for x in range(6)]), heads.record() as recording:
        found = model.generate(sound, **options)
    expected = zeroed.generate(sound, **options)
    assert_near(torch.cat(found["logits"]), torch.cat(expected["logits"]))
    assert_close(found["cross_attentions"], expected["cross_attentions"])  # which give the times
    assert recording.summary().entropy.isfinite().all()


def checkpointed(kind, reentrant):
    if kind == "own":
        model = small_gpt()
        model.reentrant = reentrant
        return model, lambda: model(tokens())
    model = models.small("llama").train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, lambda: model(tokens(), use_cache=False).logits


@pytest.mark.parametrize("backward", ["inside", "after", "in another block"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["own", "llama"])
def test_checkpointing_changes_nothing(kind, reentrant, backward):
    steps, summaries = [], []
    for way in (None, reentrant):
        model, run = checkpointed(kind, way)
        heads = ah.attach(model, tokens())
        with heads.ablate(["0.1", "2.2"], "mean", source=tokens(7)), heads.record() as recording:
            model(tokens(5))
            out = run()
            step = gradients(model, out) if backward == "inside" else None
        if backward == "in another block":
            with pytest.warns(UserWarning, match=r"layers \[1\] never ran"), heads.ablate("1.0"):
                step = gradients(model, out)
        steps.append(step or gradients(model, out))
        summaries.append(recording.summary().entropy)
    assert_same_step(*steps)
    assert_close(*summaries)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_a_checkpoint_inside_another(inner, outer):
    model, x = small_gpt(), torch.randn(2, 5, 48, requires_grad=True)
    heads, (first, second, _) = ah.attach(model, tokens()), model.blocks

    def both(x):
        return second(first(checkpoint(first, x, use_reentrant=inner)))

    with heads.ablate(["0.1", "1.2"], "mean", source=tokens(7)):
        found, expected = checkpoint(both, x, use_reentrant=outer), second(first(first(x)))
    assert_same_step(gradients(model, found), gradients(model, expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_detach_waits_for_an_ablated_backward_pass(reentrant):
    model, run = checkpointed("own", reentrant)
    heads = ah.attach(model, tokens())
    with heads.ablate("0.0"):
        out = run()
    with pytest.raises(RuntimeError, match="its backward pass"):
        heads.detach()
    del out
    heads.detach()


def test_compiled_layers_in_checkpoints_need_backward_inside_the_block():
    (model, run), (plain, run_plain) = checkpointed("llama", True), checkpointed("llama", None)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.self_attn.compile(backend="aot_eager")
    with ah.attach(model).ablate("1.1"), ah.attach(plain).ablate("1.1"):
        assert_same_step(gradients(model, run()), gradients(plain, run_plain()))
        out = run()
    with pytest.raises(NotImplementedError, match="backward must run inside"):
        out.sum().backward()


@pytest.mark.parametrize("mode", ["zero", "mean"])
def test_an_ablated_transformers_model_compiles_whole(mode):
    model = models.small("llama")
    heads, options = ah.attach(model), {"backend": "eager", "fullgraph": True}
    torch.compiler.reset()
    compiled = torch.compile(model, **options)
    plain = compiled(tokens(), use_cache=False).logits
    with heads.ablate("1.1", mode, source=tokens(7) if mode == "mean" else None):
        found = compiled(tokens(), use_cache=False).logits
        assert_near(found, model(tokens()).logits)
    assert not torch.allclose(found, plain, atol=1e-3)


def test_a_module_at_several_depths():
    model, ids = models.small("albert"), tokens()
    expected = model(ids, output_attentions=True)
    heads = ah.attach(model)
    assert len(heads.names) == 6
    with heads.ablate("0.2", "patch", source=ids), heads.record("0.4") as recording:
        model(ids[:, :5].flip(1))
        assert_near(model(ids).logits, expected.logits)
    for depth, patterns in enumerate(expected.attentions):
        assert_close(recording.pattern("0.4", call=depth), patterns[:, 4])
        assert_close(recording.stats(0, call=depth).key_mass, patterns.sum(2))
    assert torch.equal(recording.pattern("0.4"), recording.pattern("0.4", call=2))
    with pytest.raises(ValueError, match="call is 3, and must be from 0 to 2"):
        recording.stats("0.4", call=3)
    for model.config.num_hidden_layers in (2, 4):
        ablation, model.config.num_hidden_layers = heads.ablate("0.2", "patch", source=ids), 3
        with pytest.raises(ValueError, match="cannot be paired"), ablation:
            model(ids)


def test_only_the_users_runs_are_recorded():
    model, ids = models.small("gpt2"), tokens()
    heads = ah.attach(model)
    with heads.record() as expected:
        model(ids)
    with heads.record() as found:
        with heads.ablate("2.0", "mean", source=ids.flip(1)[:2]):
            model(ids)
        heads.scan(), heads.importance(ids[:1]), ah.attach(model, ids[:1])
    assert_close(found.summary().entropy, expected.summary().entropy)
    assert_close(found.stats(1), expected.stats(1))


def test_a_hidden_run_leaves_another_thread_alone():
    model, ids, found = models.small("gpt2"), tokens(), []
    heads = ah.attach(model)
    expected = heads.importance(ids)

    def in_another_thread(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: found.append(model(ids[:1, :4]).logits))
        thread.start(), thread.join()

    hook = model.transformer.h[1].register_forward_hook(in_another_thread)
    with heads.record() as recording:
        assert_close(heads.importance(ids), expected)
    assert recording.stats("0.0").entropy.shape == (1, 4)
    assert_close(found[0], model(ids[:1, :4]).logits)


@pytest.mark.parametrize("length", [5, 12])
def test_a_prompt_in_chunks(length):
    model, ids = models.small("llama"), tokens(length)
    heads, options = ah.attach(model), {"max_new_tokens": 4}
    with heads.ablate(heads.names[:9], "mean", source=ids), heads.record() as chunked:
        found = model.generate(ids, prefill_chunk_size=4, **options)
    with heads.ablate(heads.names[:9], "mean", source=ids), heads.record() as whole:
        assert torch.equal(found, model.generate(ids, **options))
    assert_close(chunked.stats(2), whole.stats(2), rtol=0, atol=1e-4)


@pytest.mark.parametrize("way", ["positions", "offsets", "mask"])
def test_importance_of_packed_examples(way):
    heads, ids, lengths = ah.attach(models.small("llama")), tokens(13)[:1], [3, 6, 4]
    given = {"input_ids": ids, "position_ids": torch.cat([*map(torch.arange, lengths)])[None]}
    if way == "offsets":
        given["cu_seq_lens_q"] = given["cu_seq_lens_k"] = torch.tensor([0, 3, 9, 13])
    if way == "mask":
        blocks = torch.block_diag(*(torch.ones(x, x) for x in lengths))
        given["attention_mask"] = blocks.tril().bool()[None, None]
    assert_near(heads.importance(given), heads.importance(ids.split(lengths, 1)))

    def loss(outputs, _):
        return outputs.logits.sin().sum((1, 2))

    assert_near(
        heads.importance(given, loss=loss), heads.importance(ids.split(lengths, 1), loss=loss)
    )


def test_an_encoder_decoder_with_labels():
    model, padded = models.small("t5"), models.batch("right", 9)
    real = padded["attention_mask"]
    given = models.batch() | {"labels": padded["input_ids"].where(real.bool(), -100)}
    heads, results = ah.attach(model), []
    for inputs in (given, given | {"decoder_attention_mask": real}):
        with heads.ablate(heads.names[::4], "mean", source=inputs), heads.record() as recording:
            results.append((model(**inputs).loss, recording.summary().entropy))
    assert_close(*results)


def tensor_bytes(thing):
    sizes = {}

    class Counter(pickle.Pickler):
        def persistent_id(self, x):
            if isinstance(x, torch.Tensor):
                sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return 0 if isinstance(x, torch.Tensor | torch.nn.Module) else None

    with open("/dev/null", "wb") as nowhere:
        Counter(nowhere).dump(thing)
    return sum(sizes.values())


def test_a_long_generation_is_recorded_in_linear_memory():
    model, sizes = models.small("llama", num_hidden_layers=1), []
    heads = ah.attach(model)
    for count in (150, 300):
        with heads.record() as recording:
            ids = model.generate(tokens(4), max_new_tokens=count, suppress_tokens=[0])
        sizes.append(tensor_bytes(recording))
    assert sizes[1] < 2.2 * sizes[0]
    with heads.record() as whole:
        model(ids[:, :-1])
    assert_close(recording.stats(0).key_mass, whole.stats(0).key_mass, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kept", "is_known"), [(4, True), (2, False), (9, False), (40, True)])
def test_a_cache_that_is_cut_back(kept, is_known):
    model, ids = models.small("llama", num_hidden_layers=1), tokens(50)
    heads, cache = ah.attach(model), transformers.DynamicCache()
    with heads.record() as recording, heads.record(stats=["entropy"]) as of_queries:
        for piece in ids.split([4] + [1] * 46, 1):
            model(piece, past_key_values=cache)
        cache.crop(kept - 50)
        model(ids[:, kept : kept + 1], past_key_values=cache)
    with heads.record() as whole:
        model(ids[:, : kept + 1])
    assert_close(of_queries.stats(0).entropy, whole.stats(0).entropy)
    if is_known:
        assert_close(recording.stats(0).key_mass, whole.stats(0).key_mass)
    else:
        with pytest.raises(NotImplementedError, match="key_mass counts queries that were taken"):
            recording.stats(0)


def test_the_largest_logit():
    model = small_gpt()
    heads, largest = ah.attach(model, tokens()), []
    with heads.record(stats=["max_logit"]) as recording:
        for count in (14, 3):
            model(tokens(count))
            largest.append(recording.stats(1).max_logit.amax((0, 2)))
    assert_close(recording.summary(reduce="max").max_logit[1], torch.maximum(*largest))
    with pytest.raises(ValueError, match="reduce is 'sum'"):
        recording.summary(reduce="sum")


@pytest.mark.parametrize("first_to_go", [0, 1])
def test_two_views(first_to_go):
    model, ids = models.small("gpt2", "sdpa"), tokens()
    views = [ah.attach(model), ah.attach(model.base_model)]
    with views[0].ablate("1.1"):
        expected = model(ids).logits
    views.pop(first_to_go).detach()
    with views[0].ablate("1.1"):
        assert_close(model(ids).logits, expected)
    views[0].detach()
    assert model.config._attn_implementation == "sdpa"


def test_each_view_numbers_its_own_layers():
    model = models.small("t5")
    whole, decoder, given = ah.attach(model), ah.attach(model.decoder), models.inputs(model)
    with whole.ablate("4.1"):
        expected = model(**given).logits
    with decoder.ablate("1.1"):
        assert_close(model(**given).logits, expected)


@pytest.mark.parametrize("kind", ["own", "llama"])
def test_attach_after_deleting_a_layer(kind):
    model, run = checkpointed(kind, None)
    heads = ah.attach(model, tokens())
    del (model.blocks if kind == "own" else model.model.layers)[1]
    with pytest.raises(RuntimeError, match="call attach again"):
        heads.scan()
    assert ah.attach(model) is heads
    assert len(heads.names) == 12
    plain = run()
    with heads.ablate("1.0"):
        assert not torch.allclose(run(), plain, atol=1e-4)


def test_heads_that_give_nan_are_listed(tmp_path):
    model = models.small("gpt2")
    model.transformer.h[2].attn.c_attn.weight.data[0, 8] = torch.nan
    model.save_pretrained(tmp_path / "model")
    arguments = [tmp_path / "model", "--json", tmp_path / "a.json", "-o", tmp_path / "a.html"]
    with pytest.warns(RuntimeWarning, match=r"gave NaN.*: 2\.1$"):
        assert main(["scan", *map(str, arguments)]) == 0
    rows = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)["heads"]
    assert [row["induction"] is None for row in rows] == [at == 13 for at in range(18)]
    with pytest.warns(RuntimeWarning):
        table = ah.attach(model).scan().entropy
    assert str(table).splitlines()[4].split()[2] == "nan"
    assert len(table.top(99)) == 17
