"""Small models of every family that can be pruned, and heads to take from them."""

import pytest

import attnhead_ext as ah
import models

CUT_KINDS = [*models.DECODERS, "olmo", "gemma3_text", "bert", "roberta", "distilbert", "vit"]
FOUND_KINDS = ["gpt_neox", "phi3", "modernbert", "dinov2", "clip", "t5", "bart", "whisper"]
KINDS = CUT_KINDS + FOUND_KINDS
LAYER_0 = [f"0.{head}" for head in range(6)]
# With two KV heads: a group gone; groups of 1 and 3, which 2 KV heads also divide; groups of 2.
CUTS = {
    "uneven": [["0.3", "1.0"], ["0.4", "0.5", "1.1", "2.0", "2.4"]],
    "an empty first layer": [LAYER_0[:2], [*LAYER_0[2:], "2.1"]],
}
cuts = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)


def pruned(kind, cut=CUTS["uneven"]):
    model = models.small(kind)
    for names in cut:
        ah.attach(model).prune(in_every_stack(model, names))
    return model


def in_every_stack(model, names):
    """The layers of a second tower, or of a decoder, lose the same heads as the first three."""
    count = len(ah.attach(model).layers)
    return [f"{at}{name[1:]}" for name in names for at in range(int(name[0]), count, 3)]


def logits_of(model, side="left"):
    return models.real_logits(model, models.inputs(model, side))
