"""Real models train and generate on the kernels that their first call chose."""

import pytest
import torch

import emulator
import main_job
import models
from attnhead_ext import autograd
from attnhead_ext.kernels._families import SM80_DECODE, SM80_FUSED, SM90_FUSED
from emulated_check import checking
from machine_code import short_name


@pytest.mark.slow
@pytest.mark.emulated
def test_pretrained_models_on_the_hopper_kernels(capsys):
    families = [SM90_FUSED, SM80_FUSED, SM80_DECODE]
    for name, checks in ((models.GPT2, 1), (models.SMOLLM2, 0)):
        model = models.pretrained(name, num_hidden_layers=2)
        ids = torch.tensor(models.tokenizer(name)(main_job.TEXT * 2).input_ids)
        with (
            checking(families=families, speeds={SM90_FUSED: 1.5}),
            emulator.emulating(90, kernel=None),
            emulator.counting() as launches,
        ):
            errors = main_job.errors(model, ids)
        assert capsys.readouterr().err.count("using sm90 fused") == checks
        assert main_job.matches(errors), errors
        kernels = {short_name(x.kernel) for x in launches if x.tensor_core_operations}
        assert kernels == {"hopper_forward", "hopper_backward", "decode"}


def test_the_row_of_gpu_check_passes_and_can_fail(monkeypatch):
    assert main_job.main(["--device", "cpu"]) == 0
    right = autograd.attend
    monkeypatch.setattr(
        autograd, "attend", lambda x, **options: right(x._replace(scale=1.2 * x.scale), **options)
    )
    assert main_job.main(["--device", "cpu"]) == 1
