"""What is left of a pruning or a save that fails, and of what was made before it."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
import models
from attnhead_ext.pruning import _checking as checking
from attnhead_ext.pruning import _folders as folders
from attnhead_ext.pruning import _plan
from pruning import logits_of, pruned


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_an_optimizer_from_before_refuses_to_step(kind):
    model = models.small(kind)
    before = torch.optim.SGD(model.parameters(), lr=0.1)
    ah.attach(model).prune("0.1")
    logits_of(model).sum().backward()
    with pytest.raises(RuntimeError, match="Make the optimizer again"):
        before.step()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize("planted", [0, math.nan])
def test_a_fault_in_one_row_fails_the_check_and_leaves_the_model(planted, monkeypatch):
    model, narrow = models.small("phi3", dtype=torch.bfloat16, hidden_size=384), _plan.narrow
    heads = ah.attach(model)
    expected, optimizer = logits_of(model), torch.optim.SGD(model.parameters(), lr=0.1)

    def faulty(projection, side, features):
        narrow(projection, side, features)
        if side.endswith("inputs"):
            projection.weight.data[3] = planted

    monkeypatch.setattr(_plan, "narrow", faulty)
    with pytest.raises(NotImplementedError, match="would not equal zero ablation"):
        heads.prune("2.1")
    assert torch.equal(logits_of(model), expected)
    optimizer.step()


@pytest.mark.parametrize("kind", ["llama", "phi3"])
@pytest.mark.parametrize("fault", ["Missing", "Unexpected"])
def test_a_strict_load_that_fails_changes_nothing(kind, fault):
    state, model = pruned(kind).state_dict(), models.small(kind)
    state = {name: x + 1 if x.is_floating_point() else x for name, x in state.items()}
    state.pop("lm_head.weight") if fault == "Missing" else state.update(other=torch.ones(1))
    heads, expected = ah.attach(model), logits_of(model)
    parent = torch.nn.Sequential(model)
    with pytest.raises(RuntimeError, match=f"{fault} key"):
        model.load_state_dict(state)
    with pytest.raises(RuntimeError, match=f"{fault} key"):
        parent.load_state_dict({f"0.{name}": x for name, x in state.items()})
    assert len(heads.names) == 18
    assert torch.equal(logits_of(model), expected)
    assert any(model.load_state_dict(state, strict=False))
    assert heads.names == ah.attach(pruned(kind)).names


def test_a_module_is_not_pruned_by_half_a_state():
    source, module = ah.MultiheadAttention(8, 4), ah.MultiheadAttention(8, 4)
    source.prune([1])
    (state := source.state_dict()).pop("in_proj_bias")
    with pytest.raises(ValueError, match="lacks in_proj_bias"):
        module.load_state_dict(state)
    assert module.heads == (0, 1, 2, 3)


def test_results_agree_only_in_every_token_and_in_what_is_not_finite():
    expected = torch.randn(2, 300, 64).bfloat16()
    expected[0, 0, 0] = -math.inf
    assert checking.agree([expected * 1.01], [expected])
    for place, value in (((1, 7), 0), ((1, 7, 7), math.nan), ((0, 0, 0), math.inf)):
        (found := expected.clone())[place] = value
        assert not checking.agree([found], [expected])


@pytest.mark.parametrize("moves", [0, 2])
def test_a_save_that_is_interrupted(tmp_path, monkeypatch, moves):
    rename, left, model = Path.rename, iter(range(moves)), pruned("llama")

    def interrupted(file, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        rename(file, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "rename", interrupted)
        ah.attach(model).save(tmp_path / "a" / "b")
    assert [*tmp_path.iterdir()] == []


def test_a_save_that_is_killed(tmp_path):
    code = """if True:
        import os, pathlib, sys, attnhead_ext as ah, pruning
        rename = pathlib.Path.rename
        pathlib.Path.rename = lambda x, y: os._exit(9) if x.name == "config.json" else rename(x, y)
        ah.attach(pruning.pruned("llama")).save(sys.argv[1])
    """
    killed = subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=Path(models.__file__).parent
    )
    assert killed.returncode == 9
    with pytest.raises((OSError, ValueError)):
        ah.load(tmp_path)
    ah.attach(model := pruned("gpt2")).save(tmp_path)
    assert_close(logits_of(ah.load(tmp_path)), logits_of(model))
    assert not [*tmp_path.glob(".*")]


def test_two_saves_into_one_folder(tmp_path):
    with folders.filling(tmp_path) as draft:
        (draft / "config.json").touch()
        with pytest.raises(FileExistsError, match="another process"), folders.filling(tmp_path):
            pass
    assert [x.name for x in tmp_path.iterdir()] == ["config.json"]
