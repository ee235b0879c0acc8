"""Attaching and detaching, names, scans and tables."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

import attnhead_ext as ah
import models


def test_importing_needs_only_torch(tmp_path):
    optional = "{'transformers', 'pandas', 'matplotlib', 'rich'}"
    code = f"import sys, attnhead_ext; print(sorted({optional} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[]\n"


@pytest.mark.parametrize(("kind", "before"), [("gpt2", "sdpa"), ("t5", "eager"), ("vit", "sdpa")])
def test_detach_restores_the_model(kind, before):
    def state():
        configs = [x.config._attn_implementation for x in model.modules() if hasattr(x, "config")]
        return set(configs), [sorted(vars(module)) for module in model.modules()]

    model = models.small(kind, before)
    original, heads = state(), ah.attach(model)
    assert state()[0] == {"attnhead"}
    assert ah.attach(model) is heads
    heads.detach()
    assert state() == original
    with pytest.raises(RuntimeError, match="detached"):
        heads.scan()


def test_a_copy_has_heads_of_its_own():
    heads = ah.attach(model := models.small("llama"))
    ah.attach(copy.deepcopy(model)).prune(["0.1"])
    assert len(heads.names) == 18
    assert model.model.layers[0].self_attn.q_proj.out_features == 48


def test_what_is_unsupported_names_its_family():
    bloom = transformers.BloomModel(
        transformers.BloomConfig(vocab_size=9, hidden_size=8, n_layer=1)
    )
    for refused, family in [
        (lambda: ah.attach(bloom), "bloom"),
        (lambda: ah.attach(models.small("vit")).scan(), "vit"),
    ]:
        with pytest.raises(NotImplementedError, match=f"the {family} family"):
            refused()
    with pytest.raises(NotImplementedError, match="which a BertForMaskedLM has not"):
        ah.attach(models.small("bert")).copying()
    assert bloom.config._attn_implementation == "eager"
    with pytest.raises(TypeError, match="model is a Linear"):
        ah.attach(torch.nn.Linear(1, 1))


def test_another_back_end_is_noticed():
    heads = ah.attach(model := models.small("gpt2"))
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="left our back end"), heads.ablate("0.0"):
        pass
    assert ah.attach(model).scan().induction.isfinite().all()


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("3.0", ValueError, "layers go from 0 to 2"),
        ("0.6", ValueError, "heads go from 0 to 5"),
        ("1.1", ValueError, "it was pruned"),
        ("-1.0", ValueError, "no head's name"),
        (0.1, TypeError, "must be a string"),
    ],
)
def test_a_bad_name_prunes_nothing(name, error, message):
    heads = ah.attach(models.small("gpt2"))
    heads.prune("1.1")
    with pytest.raises(error, match=message):
        heads.prune(["0.0", name])
    assert len(heads.names) == 17


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_oss", "bert", "gpt_neox"])
def test_scan_is_its_recipe_on_eager_patterns(kind):
    model = models.small(kind)
    drawn = torch.randint(9, 97, (3, 11), generator=torch.Generator().manual_seed(4))
    tokens = torch.cat([torch.ones(3, 1).long(), drawn, drawn], 1)
    patterns = torch.stack(model(tokens, output_attentions=True).attentions).detach()
    scores = ah.attach(model.train()).scan(sequences=3, length=11, seed=4)
    assert model.training
    expected = {
        "induction": patterns.diagonal(-10, 3, 4)[..., 2:],
        "previous_token": patterns.diagonal(-1, 3, 4),
        "duplicate_token": patterns.diagonal(-11, 3, 4)[..., 1:],
        "first_token": patterns[..., 1:, 0],
        "entropy": torch.special.entr(patterns[..., 1:, :]).sum(-1),
    }
    assert list(scores) == list(expected)
    for name, values in expected.items():
        torch.testing.assert_close(scores[name], values.mean((1, 3)))


def test_the_default_recipe_fits_the_model():
    heads = ah.attach(models.small("roberta", max_position_embeddings=41, bos_token_id=None))
    recipe = heads.scan().recipe
    assert (recipe["length"], recipe["token_range"], recipe["start_token"]) == (20, [9, 97], None)
    with pytest.raises(ValueError, match="length is 21, and must be from 3 to 20"):
        heads.scan(length=21)


def test_tables_are_tensors_that_print_and_convert():
    heads = ah.attach(models.small("gpt2"))
    heads.prune(["0.0", "2.5"])
    scores = heads.scan()
    table = copy.deepcopy(scores.entropy)
    assert type(table + 0) is torch.Tensor
    assert table.isnan().nonzero().tolist() == [[0, 0], [2, 5]]
    assert table[table.top(1)[0]] == table.nan_to_num(0).max()
    assert table[table.top(1, largest=False)[0]] == table.nan_to_num(99).min()
    assert f"{table}".splitlines()[3].split() == ["1", *(f"{x:.2f}" for x in table[1].tolist())]
    assert table.to_pandas().loc[1, 4] == table["1.4"].item()

    frame = scores.to_pandas()
    assert [f"{row.layer}.{row.head}" for row in frame.itertuples()] == heads.names
    assert frame.induction[0] == scores.induction[0, 1].item()
    assert f"{scores.induction.top(1)[0]} (" in str(scores)
    assert "token 1, then 50 random tokens from 9 to 96" in str(scores)
