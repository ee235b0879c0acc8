"""What is recorded, against eager attention's patterns of each sequence alone."""

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
import models
from attnhead_ext._unfused import weight_on
from machine import peak_memory

TARGETS = torch.arange(40) - 2


def assert_recorded(recording, name, row, tokens, pattern):
    """`tokens` are the positions in the batch's row of those that `pattern` is of."""
    found = ah.HeadStats(*(x[row, tokens] for x in recording.stats(name)))
    expected = [torch.special.entr(pattern).sum(-1), pattern.sum(0), pattern]
    ours = [found.entropy, found.key_mass, recording.pattern(name)[row][tokens][:, tokens]]
    assert_close(ours, expected, rtol=0, atol=2e-5)
    assert_close(weight_on(pattern, found.argmax - tokens[0]), pattern.amax(-1), rtol=0, atol=2e-5)
    on_target = weight_on(pattern, TARGETS[tokens] - tokens[0])
    assert_close(found.target_mass, on_target, rtol=0, atol=2e-5)


def eager_pattern(kind, ids):
    with torch.no_grad():
        return models.small(kind)(ids[None], output_attentions=True).attentions[2][0, 4]


@pytest.mark.parametrize(
    ("kind", "side"),
    [(kind, "right") for kind in ("gpt2", "bert", "gpt_neox", "modernbert")]
    + [(kind, side) for kind in ("gemma2", "gpt_oss") for side in ("left", "right")],
)
def test_padding_counts_in_nothing(kind, side):
    model, given = models.small(kind), models.batch(side)
    with ah.attach(model).record(["2.4", "2.0"], targets=TARGETS) as recording:
        model(**given)
    real = given["attention_mask"].bool()
    for row, (ids, own) in enumerate(zip(given["input_ids"], real, strict=True)):
        assert_recorded(recording, "2.4", row, own.nonzero()[:, 0], eager_pattern(kind, ids[own]))
    stats = recording.stats("2.4")
    assert stats.entropy[~real].isnan().all()
    assert (stats.argmax[~real] == -1).all()
    assert not stats.key_mass[~real].any()
    assert not recording.pattern("2.4")[~real].any()
    assert_close(recording.summary().entropy["2.4"], stats.entropy[real].mean())
    assert_close(recording.summary().max_logit[2], recording.stats(2).max_logit.nanmean((0, 2)))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_steps_of_generation_are_joined(kind, options):
    model, given = models.small(kind), models.batch("left", 8)
    with ah.attach(model).record("2.4", targets=TARGETS) as recording:
        sequences = model.generate(**given, max_new_tokens=7, suppress_tokens=[0], **options)
    for row, ids in enumerate(sequences[:, :-1]):
        tokens = ids.nonzero()[:, 0]
        assert_recorded(recording, "2.4", row, tokens, eager_pattern(kind, ids[tokens]))


def test_packed_sequences():
    model, ids = models.small("llama"), models.batch()["input_ids"]
    positions = torch.cat([torch.arange(5), torch.arange(9)])[None]
    with ah.attach(model).record("2.4", targets=TARGETS) as recording:
        model(ids, position_ids=positions, use_cache=False)
    for tokens in torch.arange(14).split([5, 9]):
        assert_recorded(recording, "2.4", 1, tokens, eager_pattern("llama", ids[1, tokens]))


def test_cross_attention_has_the_decoders_padding():
    model = models.small("t5")
    given = models.inputs(model, "right")
    patterns = model(**given, output_attentions=True).cross_attentions[0].detach()
    heads = ah.attach(model)
    layer = heads.layers.index("decoder.block.0.layer.1.EncDecAttention")
    with heads.record() as recording:
        model(**given)
    counted = given["decoder_attention_mask"][:, None, :, None]
    assert_close(recording.stats(layer).key_mass, (patterns * counted).sum(2))


def test_means_cover_every_batch_and_the_rest_only_the_latest():
    model = models.small("vit")
    images, heads = models.inputs(model)["pixel_values"], ah.attach(model)
    with heads.record(stats=["entropy"]) as whole:
        model(images)
    with heads.record(stats=["entropy"]) as parts:
        model(images[:1]), model(images[1:2]), model(images[2:])
    model(images)
    assert_close(parts.summary().entropy, whole.summary().entropy)
    assert_close(parts.stats("1.1").entropy, whole.stats("1.1").entropy[2:])
    assert parts.stats("1.1").key_mass is None
    with pytest.raises(ValueError, match=r"pattern of 1\.1 was not recorded"):
        parts.pattern("1.1")


def test_memory_is_linear_in_tokens():
    model = models.small("llama", max_position_embeddings=8000)
    heads = ah.attach(model)

    def record():
        with torch.no_grad(), heads.record(targets=torch.arange(8000)):
            model(torch.ones(1, 8000).long())

    assert peak_memory(record, torch.device("cpu")) < 8000**2 * 4 / 2  # half of one head's pattern


@pytest.mark.parametrize("checkpoints", [False, True])
def test_recording_leaves_dropout_as_it_was(checkpoints):
    model, given = models.small("gpt2").train(), models.batch("right")
    heads = ah.attach(model)
    if checkpoints:
        model.gradient_checkpointing_enable()

    def gradient():
        torch.manual_seed(0)
        model.zero_grad()
        model(**given, use_cache=False).logits.square().sum().backward()
        return model.transformer.wte.weight.grad

    expected = gradient()
    with heads.record(patterns=["1.2"]):
        assert torch.equal(gradient(), expected)
