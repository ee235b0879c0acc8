"""What users stored with a released version opens, whole. That version's own code stores it."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import attnhead_ext as ah
import models
import stored
from any_models import tokens
from attnhead_ext.caches._channels import Channels

ROOT = Path(__file__).resolve().parents[2]
RELEASES = {"494a267": 6, "909defe": 9}  # with how many operators each had

each_kind = pytest.mark.parametrize("kind", stored.PRUNED)
since_format_2 = pytest.mark.parametrize("folder", ["909defe"], indirect=True)


@pytest.fixture(scope="module", params=RELEASES)
def folder(request, tmp_path_factory):
    command = ["git", "archive", request.param, "attnhead_ext"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"this copy has no history back to {request.param}"
        )
    path = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=path, check=True)
    for kind in ("own", "phi3"):
        torch.save(narrowed(kind).state_dict(), path / f"narrow {kind}.pt")
    environment = os.environ | {"PYTHONPATH": f"{path}:{ROOT / 'examples'}"}
    subprocess.run([sys.executable, stored.__file__, path], cwd=path, env=environment, check=True)
    return path


def narrowed(kind):
    model, heads = stored.narrowed(kind)
    heads.prune(["0.1", "2.3"])
    return model


def unpickled(path):
    return torch.load(path, weights_only=False)


def assert_same_modules(found):
    x, expected = torch.randn(2, 5, 8), stored.modules()
    assert_close(found["head"](x), expected["head"](x))
    assert_close(found["pruned"](x, x, x), expected["pruned"](x, x, x))
    assert found["pruned"].heads == (0, 2, 3)
    assert found["pruned"].state_dict().keys() == expected["pruned"].state_dict().keys()


def assert_same_model(found, kind, is_pruned=True):
    expected, heads = stored.attached(kind, is_pruned)
    given = models.batch("left")
    assert_close(models.real_logits(found, given), models.real_logits(expected, given))
    assert ah.attach(found).names == heads.names
    with ah.attach(found).ablate("2.0"), heads.ablate("2.0"):
        assert_close(models.real_logits(found, given), models.real_logits(expected, given))


def test_state_dicts_of_our_modules(folder):
    new = {"head": ah.AttentionHead(8, 4, causal=True, bias=True)}
    new["pruned"] = ah.MultiheadAttention(8, 4, batch_first=True)
    for name, state in torch.load(folder / "states.pt").items():
        new[name].load_state_dict(state)
    assert_same_modules(new)


@each_kind
def test_state_dicts_of_pruned_models(folder, kind):
    model, _ = stored.attached(kind, is_pruned=True)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_state_dict(torch.load(folder / f"state of {kind}.pt"))
    assert_same_model(model, kind)


@each_kind
def test_saved_folders(folder, kind):
    assert_same_model(ah.load(folder / kind), kind)


def test_pickled_modules(folder):
    assert_same_modules(unpickled(folder / "modules.pt"))


@each_kind
@pytest.mark.parametrize("state", ["attached", "ablated", "pruned"])
def test_pickled_models(folder, kind, state):
    assert_same_model(unpickled(folder / f"{state} {kind}.pt"), kind, state == "pruned")


@each_kind
def test_a_pickled_model_saves_in_the_present_format(folder, kind, tmp_path):
    ah.attach(model := unpickled(folder / f"pruned {kind}.pt"))
    model.save_pretrained(tmp_path / "again")
    assert_same_model(ah.load(tmp_path / "again"), kind)


@each_kind
def test_a_saved_folder_is_trained_and_saved_over(folder, kind, tmp_path):
    own = shutil.copytree(folder / kind, tmp_path / "own")
    (model := ah.load(own)).get_input_embeddings().weight.data += 1
    model.save_pretrained(own)
    assert_close(ah.load(own).state_dict(), model.state_dict())


def test_a_pickled_model_still_detaches_to_its_earlier_back_end(folder):
    ah.attach(model := unpickled(folder / "attached gpt2.pt")).detach()
    assert model.config._attn_implementation == "eager"


def test_pickles_open_in_a_process_that_has_imported_nothing_of_ours(folder, tmp_path):
    code = (
        "import sys, torch; _, model = (torch.load(x, weights_only=False) for x in sys.argv[1:]);"
        "print(model(torch.ones(1, 3).long()).logits.shape[-1])"
    )
    command = [sys.executable, "-c", code, folder / "results.pt", folder / "pruned llama.pt"]
    assert int(subprocess.check_output(command, cwd=tmp_path)) == models.VOCABULARY


def test_pickled_functions_and_results(folder):
    results = unpickled(folder / "results.pt")
    *functions, register = results["functions"]
    expected = [getattr(ah, name) for name in stored.FUNCTIONS]
    expected += [getattr(ah.distributed, name) for name in ah.distributed.__all__]
    assert [x.func for x in functions] == expected
    assert register is ah.hf.register
    assert type(results["stats"]) is ah.HeadStats
    assert_close(results["circuit"].full(), stored.modules()["pruned"].qk_circuit().full())
    assert results["scores"].induction.top(2) == ["0.0", "1.1"]
    assert "0.0 (1.00)" in str(results["scores"])


def test_pickled_recordings(folder):
    recording, as_it_was_read = unpickled(folder / "recording.pt")
    assert_close(stored.read(recording), as_it_was_read, equal_nan=True)
    assert recording.pattern("1.1").std() > 0.1


@since_format_2
@pytest.mark.parametrize("kind", ["own", "phi3"])
def test_pickled_models_with_narrowed_projections(folder, kind):
    def logits(model):
        with ah.attach(model).ablate("1.0"):
            return getattr(outputs := model(tokens()), "logits", outputs)

    found, expected = unpickled(folder / f"narrowed {kind}.pt"), narrowed(kind)
    assert_close(logits(found), logits(expected))
    assert_close(
        ah.attach(found).scan().entropy, ah.attach(expected).scan().entropy, equal_nan=True
    )
    ah.attach(expected).prune("1.5")
    found.load_state_dict(expected.state_dict())
    assert_close(logits(pickle.loads(pickle.dumps(found))), logits(expected))
    ah.attach(found).detach()
    assert not [x for x in vars(found).values() if "attnhead" in type(x).__module__]


@since_format_2
def test_pickled_caches_and_masks(folder):
    def written(model, caches):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        outputs = (model.generate(tokens(40), past_key_values=x, **options) for x in caches)
        return [x.logits for x in outputs], [x.kept for x in caches]

    model, expected = stored.with_caches(is_filled=False)
    with mock.patch.object(Channels, "of", return_value=None), torch.no_grad():  # as in format 2
        for cache in expected:
            model(tokens(40)[:, :35], past_key_values=cache)
    assert_close(written(*unpickled(folder / "caches.pt")), written(model, expected))
    q = torch.randn(1, 2, 70, 8)
    found = ah.attention(q, q, q, unpickled(folder / "mask.pt"))
    assert_close(found, ah.attention(q, q, q, causal=True))


def test_exported_programs(folder):
    def results(module):
        inputs = [x.requires_grad_(x.is_floating_point()) for x in stored.program_inputs()]
        outputs = module(*inputs)
        return outputs, torch.autograd.grad(sum(x.sin().sum() for x in outputs), inputs[:-1])

    program = torch.export.load(folder / "program.pt2")
    assert_close(results(program.module()), results(stored.EveryOperator()))


def test_every_operator_still_takes_its_released_arguments(folder, request):
    schemas = list(map(torch._C.parse_schema, (folder / "schemas").read_text().splitlines()))
    assert len(schemas) == RELEASES[request.node.callspec.params["folder"]]
    for released in schemas:
        now = getattr(torch.ops.attnhead_ext, released.name.partition("::")[2]).default._schema
        assert now.is_backward_compatible_with(released), released.name
