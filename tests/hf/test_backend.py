"""The transformers back end against eager attention."""

import pytest
import torch
import transformers

import attnhead_ext as ah
import models
from attnhead_ext.capture._transformers import backend
from models import DECODERS, assert_near
from targets import CUDA_TARGETS, LargestTensor, on

ah.hf.register()

OTHERS = ["bert", "modernbert", "distilbert", "vit", "t5"]
PRETRAINED = [models.GPT2, models.BERT, models.DISTILBERT, models.T5, models.VIT]
sides = pytest.mark.parametrize("side", ["none", "left", "right"])


def both(kind, **changes):
    return [models.small(kind, name, **changes) for name in ("attnhead", "eager")]


def logits_and_gradients(model, given):
    model.zero_grad()
    logits = models.real_logits(model, given)
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[-1]
    torch.nn.functional.cross_entropy(logits, labels).backward()
    grads = {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}
    return logits.float(), grads


def assert_same_step(found, expected, eager=None):
    """A gradient may also be as far off as that of `eager`."""
    assert_near(found[0], expected[0])
    assert found[1].keys() == expected[1].keys()
    largest = max(grad.abs().max().item() for grad in expected[1].values())
    for name, grad in expected[1].items():  # a key bias's gradient is only rounding noise
        size = max(grad.abs().max().item(), largest / 100)
        eagers_error = 0 if eager is None else (eager[1][name] - grad).abs().max().item()
        torch.testing.assert_close(found[1][name], grad, rtol=0, atol=2e-4 * size + eagers_error)


@sides
@pytest.mark.parametrize("kind", DECODERS + OTHERS)
def test_logits_and_gradients(kind, side):
    assert_same_step(*(logits_and_gradients(m, models.inputs(m, side)) for m in both(kind)))


@on(CUDA_TARGETS[:-1])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "t5"])
def test_on_the_cuda_kernels(target, kind):
    pair = [model.to(target.device) for model in both(kind)]
    given = {name: x.to(target.device) for name, x in models.inputs(pair[0], "left").items()}
    assert_same_step(*(logits_and_gradients(model, given) for model in pair))


def share_relu_gates(leader, *followers):
    """A unit that rounding moves across zero would change the gradients by a whole term."""
    gates = {}

    def lead(relu, given, _):
        gates[relu] = given[0] > 0

    for relu, *twins in zip(*(model.modules() for model in (leader, *followers)), strict=True):
        if isinstance(relu, torch.nn.ReLU):
            relu.register_forward_hook(lead)
            for twin in twins:
                twin.register_forward_hook(lambda _, given, __, relu=relu: given[0] * gates[relu])


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_models(name):
    """Against eager attention in float64, because rounding grows in a deep model.

    GPT-2 alone needs more room: in float32, eager attention's own gradients are off by up to 2e-3.
    """
    group = [models.pretrained(name).double(), models.pretrained(name, "attnhead")]
    if name == models.GPT2:
        group.append(models.pretrained(name))
    share_relu_gates(*group)
    for side in ["none"] if name == models.VIT else ["left", "right"]:
        exact, ours, *eager = (logits_and_gradients(m, models.inputs(m, side)) for m in group)
        assert_same_step(ours, exact, *eager)


GENERATION = [{}, {"cache_implementation": "static"}, {"num_beams": 3}, {"use_cache": False}]


def assert_same_generation(pair, given, options):
    found, expected = (
        model.generate(
            **given, **options, max_new_tokens=9, output_logits=True, return_dict_in_generate=True
        )
        for model in pair
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_near(torch.stack(found.logits), torch.stack(expected.logits), 1e-4)


@pytest.mark.parametrize("options", GENERATION, ids=str)
@pytest.mark.parametrize("kind", [*DECODERS, "t5"])
def test_generation(kind, options):
    """The short prompt outgrows the window only while generating."""
    for given in (models.batch("left"), models.batch(tokens=3)):
        assert_same_generation(both(kind), given, options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [models.GPT2, models.T5])
def test_pretrained_generation(name):
    tokenizer = models.tokenizer(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The ferry left the harbour at six.", "The fog came"]
    given = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    pair = [models.pretrained(name, implementation) for implementation in ("attnhead", "eager")]
    for options in GENERATION[:3]:
        assert_same_generation(pair, given, options)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", DECODERS)
@torch.no_grad()
def test_a_prompt_in_pieces(kind, static):
    ours, eager = both(kind)
    ids = models.batch()["input_ids"]
    cache = transformers.DynamicCache(config=ours.config)
    if static:
        cache = transformers.StaticCache(ours.config, max_cache_len=20)
    pieces = [ours(x, past_key_values=cache).logits for x in ids.split([3, 4, 1, 6], 1)]
    assert_near(torch.cat(pieces, 1), eager(ids).logits)


def packed(lengths):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])


@pytest.mark.parametrize("kind", DECODERS[:-1])
@pytest.mark.parametrize("output_attentions", [False, True])
def test_packed_sequences(kind, output_attentions):
    given = {
        "input_ids": models.batch()["input_ids"],
        "position_ids": packed([[3, 11], [14], [1, 8, 5]]),
        "use_cache": False,
        "output_attentions": output_attentions,
    }
    assert_same_step(*(logits_and_gradients(model, given) for model in both(kind)))


@pytest.mark.parametrize("kind", DECODERS)
def test_cumulative_lengths_keep_sequences_apart(kind):
    ours, eager = both(kind)
    ids, offsets = models.batch()["input_ids"][:1], torch.tensor([0, 3, 14], dtype=torch.int32)
    lengths = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 11}
    alone = torch.cat([eager(x).logits for x in ids.split([3, 11], 1)], 1)
    assert_near(ours(ids, position_ids=packed([[3, 11]]), **lengths).logits, alone)


@pytest.mark.parametrize("kind", DECODERS + OTHERS)
def test_output_attentions(kind):
    given = models.inputs(models.small(kind), "right")
    found, expected = (model(**given, output_attentions=True) for model in both(kind))
    names = [name for name in expected if name.endswith("attentions") and expected[name]]
    assert names
    for name in names:
        real = given.get("attention_mask", torch.ones(3, 17))
        real = real if name in ("attentions", "encoder_attentions") else real[:, :2]
        assert len(found[name]) == 3
        for ours, eager in zip(found[name], expected[name], strict=True):
            rows = real.bool()
            assert_near(*(x[:, :, : rows.shape[1]].transpose(1, 2)[rows] for x in (ours, eager)))


@pytest.mark.parametrize("way", ["padded", "packed", "static"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "modernbert"])
def test_no_dense_mask(kind, way):
    tokens, sizes = 700, []
    given = models.batch("left", tokens)
    if way == "packed" and kind != "modernbert":
        given = {"input_ids": given["input_ids"], "position_ids": packed([[300, 400]])}
    for model in both(kind):
        with torch.no_grad(), LargestTensor() as largest:
            if way == "static" and model.can_generate():
                model.generate(**given, max_new_tokens=2, cache_implementation="static")
            else:
                model(**given, use_cache=False)
        sizes.append(largest.size)
    assert sizes[0] < tokens**2 < sizes[1]


def test_the_callers_own_mask():
    ids, shown = (
        models.batch()["input_ids"],
        (torch.rand(3, 1, 14, 14) < 0.5) | torch.eye(14).bool(),
    )
    bias = torch.zeros(shown.shape).masked_fill(~shown, torch.finfo().min)
    ours, eager = both("mistral")
    for mask in (shown, bias):
        assert_near(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=bias).logits)


def test_a_mask_of_no_known_kind_and_one_that_a_model_computes_on():
    config, x = models.small("llama", "attnhead").config, torch.zeros(2, 6, 1)
    make = transformers.masking_utils.create_causal_mask
    causal = torch.ones(2, 1, 6, 6).tril().bool()
    eager = make(models.small("llama").config, x, None, None)
    for compute in (
        lambda m: m[..., 1:],
        lambda m: m.mT,
        lambda m: 1 + m.double(),
        torch.Tensor.bool,
    ):
        torch.testing.assert_close(compute(make(config, x, None, None)), compute(eager))
    with pytest.raises(NotImplementedError, match="in place"):
        make(config, x, None, None)[0] = False

    mask = make(config, x, None, None, or_mask_function=lambda b, h, q, k: k < 3)
    q, k, v = torch.randn(3, 2, 4, 6, 8)
    out, _ = backend.attention(torch.nn.Identity(), q, k, v, mask)
    assert_near(
        out.transpose(1, 2), ah.reference.attention(q, k, v, causal | (torch.arange(6) < 3))
    )


def test_without_a_mask_the_arguments_decide():
    module, (q, k, v) = torch.nn.Identity(), torch.randn(3, 2, 4, 9, 8)
    module.is_causal = True
    for given, meaning in [
        ({}, {"causal": True}),
        ({"is_causal": False}, {}),
        ({"sliding_window": 3}, {"window": (2, 0)}),
    ]:
        out, _ = backend.attention(module, q, k, v, None, **given)
        assert_near(out.transpose(1, 2), ah.reference.attention(q, k, v, **meaning))


@pytest.mark.parametrize("name", ["head_mask", "block_indices"])
def test_an_unknown_argument_raises(name):
    model = models.small("bert", "attnhead")
    with pytest.raises(NotImplementedError, match=f"BertSelfAttention passed {name}"):
        model(**models.batch(), **{name: torch.ones(3, 6)})
    model(**models.batch(), **{name: None})


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(reentrant):
    steps = []
    for checkpoints in (False, True):
        model = models.small("gpt2", "attnhead", resid_pdrop=0.0, embd_pdrop=0.0).train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        steps.append(logits_and_gradients(model, models.batch("left")))
    assert_same_step(*steps)
    assert not torch.allclose(steps[0][0], models.real_logits(model.eval(), models.batch("left")))


@pytest.mark.parametrize("way", ["padded", "packed"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_compiled_model(kind, way):
    ours, eager = both(kind)
    given = models.batch("left") | {"use_cache": False}
    if way == "packed":
        del given["attention_mask"]
        given["position_ids"] = packed([[3, 11]])
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(*(logits_and_gradients(model, given) for model in (ours, eager)))


def test_compiled_generation():
    ours, eager = both("llama")
    torch.compiler.reset()
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert_same_generation((ours, eager), models.batch("left"), {"cache_implementation": "static"})
