import pytest
import torch

from attnhead_ext.ops import _verdict
from targets import TARGETS


def pytest_generate_tests(metafunc):
    chosen = any(
        mark.args[0] == "target" for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "target" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("target", TARGETS, indirect=True, ids=str)


def pytest_collection_modifyitems(items):
    """Hopper differs from the others only in 16-bit fused attention, and avx512bf16 in bfloat16."""

    def repeats_another(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        target, dtype = given.get("target"), given.get("dtype", torch.bfloat16)
        if getattr(target, "kernel", None) == "sm90":
            is_same = dtype.itemsize > 2
        elif getattr(target, "instruction_set", None) == "avx512bf16":
            is_same = dtype != torch.bfloat16
        else:
            return False
        return is_same or "stage" in item.nodeid or "gradcheck" in item.nodeid

    items[:] = [item for item in items if not repeats_another(item)]


def pytest_report_header():
    return f"targets: {', '.join(str(getattr(t, 'values', [t])[0]) for t in TARGETS)}"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    """No test reads or writes the user's verdicts."""
    monkeypatch.setattr(_verdict, "cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def target(request, monkeypatch):
    """Also fills new tensors with NaN or garbage, so that an unwritten element shows."""

    def poisoned(allocate):
        def call(*arguments, **options):
            tensor = allocate(*arguments, **options)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 0x54)

        return call

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    with request.param.activate():
        yield request.param
