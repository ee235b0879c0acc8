"""What is known of GPT-2's heads. The figures were measured with eager attention in float32."""

import pytest
import torch
from pytest import approx  # noqa: PT013

import attnhead_ext as ah
import models

INDUCTION = {"5.5": 0.941, "6.9": 0.925, "7.10": 0.921, "5.1": 0.910, "7.2": 0.856}


@pytest.fixture(scope="module")
def model():
    return models.pretrained(models.GPT2)


def highest(table, count):
    return {name: table[name].item() for name in table.top(count)}


def test_scan(model):
    scores = ah.attach(model).scan()
    for table, known in [
        (scores.induction, INDUCTION | {"10.1": 0.515}),
        (scores.previous_token, {"4.11": 0.989, "3.7": 0.532, "6.8": 0.504}),
        (scores.duplicate_token, {"3.0": 0.677, "0.5": 0.652, "0.1": 0.246}),
    ]:
        assert highest(table, len(known)) == approx(known, abs=0.001)


@torch.no_grad()
def test_the_repeat_needs_the_induction_heads(model):
    drawn = torch.randint(1000, 10000, (8, 50), generator=torch.Generator().manual_seed(0))
    tokens, heads = torch.cat([torch.full((8, 1), 50256), drawn, drawn], 1), ah.attach(model)

    def loss(model):
        """From the repeat's third token on."""
        logits = model(tokens, logits_to_keep=49).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.mT, drawn[:, 2:]).item()

    eager = models.pretrained(models.GPT2)
    for layer, head in (map(int, name.split(".")) for name in INDUCTION):
        eager.transformer.h[layer].attn.c_proj.weight[64 * head : 64 * (head + 1)] = 0
    assert loss(model) == approx(0.14, abs=0.01)
    with heads.ablate(INDUCTION):
        assert 4 < loss(model) == approx(loss(eager), abs=1e-4)
    with heads.ablate(heads.random(5, exclude=INDUCTION)):
        assert loss(model) < 0.6


def test_induction_heads_read_the_previous_token_head(model):
    tables = {name: ah.attach(model).composition(name, "k") for name in INDUCTION}
    assert [table.top(1) for table in tables.values()] == [["4.11"]] * 5
    found = [tables["5.5"]["4.11"].item(), tables["6.9"]["4.11"].item(), tables["5.5"].chance]
    assert found == approx([0.097, 0.103, 0.036], abs=0.001)


def test_copying(model):
    table, known = ah.attach(model).copying(), {"5.5": 0.816, "7.10": 0.674, "11.11": 0.997}
    assert {name: table[name].item() for name in known} == approx(known, abs=0.001)
    assert ah.attach(model).copying(processed=False)["11.11"].item() == approx(0.13, abs=0.01)


def test_berts_scan_starts_with_its_own_token():
    assert (
        ah.attach(models.pretrained(models.DISTILBERT)).scan(length=3).recipe["start_token"] == 101
    )
