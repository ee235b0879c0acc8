"""The kernel that adds tokens to a cache, and the launches of a decoding step."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface

import attnhead_ext as ah
import caches
import emulator
import models
from attnhead_ext import autograd, spec
from attnhead_ext.capture._transformers import backend
from attnhead_ext.flash_attn import flash_attn_with_kvcache
from attnhead_ext.selfcheck import cases
from machine_code import short_name
from targets import CPU_TARGETS, each_dtype, on

STEP = ["append", "decode", "merge_splits"]


@each_dtype()
@pytest.mark.parametrize("storage", [cases.Storage.DENSE, cases.Storage.INT8_PAGES])
@pytest.mark.parametrize("dim", [3, 41, 256])
def test_it_gives_the_formulas_result(target, dtype, storage, dim):
    case = cases.Case(cases.Job.APPENDING, dtype, dim, storage=storage, column_major=dim == 41)
    errors = case.run(torch.device(target.device), cases.Size(2, 3, 0, 0, 0))()
    assert errors.passed, errors


def test_int8_rounds_as_torch_does_and_keeps_a_nan(target):
    new = target.randn(1, 1, 16, 40)
    new[0, 0, 1], new[0, 0, 2, 7] = 0, torch.nan
    pages, scales = new.new_zeros(2, 1, 1, 16, 40, dtype=torch.int8), new.new_zeros(2, 1, 1, 16)
    table = target.tensor([[[0]]])
    given = spec.Append(
        new, -new, *pages, table, None, None, 0, k_scales=scales[0], v_scales=scales[1]
    )
    autograd.append(given)
    expected = (new.cpu().abs().amax(-1) / 127).clamp(min=torch.finfo(new.dtype).tiny)
    torch.testing.assert_close(scales[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)
    is_number = ~expected.isnan()
    rounded = (new.cpu() / expected[..., None]).round()[is_number]
    assert torch.equal(pages[0].cpu()[is_number].float(), rounded)
    assert torch.equal(pages[1].cpu()[is_number].float(), -rounded)


def appending(lengths=3, size=16, **others):
    """The call, and its cache of K."""
    new, angles = torch.randn(2, 1, 2, 16), torch.randn(others.pop("positions", 64), 8)
    k_cache, v_cache = torch.zeros(2, 2, size, 2, 16)
    lengths = torch.tensor([lengths, 0], dtype=torch.int32) if others.pop("each", True) else lengths
    given = (new, k_cache, v_cache, new, new, angles.cos(), angles.sin(), lengths)
    return partial(flash_attn_with_kvcache, *given, causal=True, **others), k_cache


NO_PLACE = [
    {"lengths": 16},
    {"lengths": -1},
    {"positions": 3},
    {"cache_batch_idx": torch.tensor([0, -1])},
    {"block_table": torch.tensor([[0], [2]])},
]


@on(CPU_TARGETS[:1])
@pytest.mark.parametrize("changes", NO_PLACE, ids=str)
def test_the_cpu_refuses_a_token_with_no_place_before_it_writes(target, changes):
    call, cache = appending(**changes)
    with pytest.raises(ValueError, match=r"cache_seqlens|rotary_cos|page_table"):
        call()
    assert not cache.any()


@pytest.mark.emulated
@pytest.mark.parametrize("changes", NO_PLACE, ids=str)
def test_a_gpu_stops_at_such_a_token(changes):
    with emulator.emulating(80), pytest.raises(RuntimeError, match="trap"):
        appending(**changes)[0]()


def test_autograd_notices_that_a_saved_cache_has_changed():
    call, cache = appending()
    product = (cache * torch.ones(16, requires_grad=True)).sum()
    call()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles(backend):
    def run(wrapped):
        torch.manual_seed(0)
        call, cache = appending()
        return wrapped(call.func)(*call.args, **call.keywords), cache

    compiled = partial(torch.compile, backend=backend, fullgraph=True)
    torch.testing.assert_close(run(compiled), run(lambda function: function))


class TorchsLaunches(TorchDispatchMode):
    """Lists torch's own operators that would launch a kernel or a copy."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.name()
        if not (operator.is_view or "empty" in name or name.startswith("attnhead_ext")):
            self.found.append(name)
        return operator(*arguments, **options or {})


def launches_of(call, is_watched):
    """Ours. A watched call takes the dispatcher's route, and must launch nothing of torch's."""
    watcher = TorchsLaunches()
    with emulator.counting() as launched:
        if is_watched:
            with watcher:
                result = call()
        else:
            result = call()
    return result, [short_name(launch.kernel) for launch in launched] + watcher.found


each_route = pytest.mark.parametrize("is_watched", [False, True], ids=["direct", "dispatcher"])


@pytest.mark.emulated
@each_route
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"each": False},
        {"block_table": torch.tensor([[1], [0]])},
        {"cache_batch_idx": torch.tensor([1, 0]), "size": 20},
    ],
    ids=str,
)
def test_a_step_of_flash_attn_takes_three_launches(changes, is_watched):
    with emulator.emulating(80):
        assert launches_of(appending(**changes)[0], is_watched)[1] == STEP


@pytest.mark.emulated
@each_route
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@pytest.mark.parametrize("how", ["full", "int8", "window", "compressed", "pruned"])
def test_a_padded_step_from_our_caches_takes_three_launches_a_layer(
    kind, how, is_watched, monkeypatch
):
    """That is a step in which no KV head needs a new page. int8 also scales q and K's channels."""
    model, given = models.small(kind, head_dim=16), models.batch("none", 60)
    given["attention_mask"][1, :21] = 0
    heads = ah.attach(model)
    heads.prune(["0.1"] * (how == "pruned"))
    if how == "compressed":
        cache = heads.compress({name: x[:, :40] for name, x in given.items()}, keep=0.5)
    else:
        options = {"int8": {"dtype": torch.int8}, "window": {"whole": ["1.0"], "window": 4}}
        caches.in_steps(model, cache := heads.cache(**options.get(how, {})), given, [40])
    expected, by_layer = caches.in_steps(model, cache.copy(), given, [1] * 4), []

    def counted(*arguments, **options):
        result, launches = launches_of(
            partial(backend.attention, *arguments, **options), is_watched
        )
        by_layer.append(launches)
        return result

    monkeypatch.setitem(AttentionInterface._global_mapping, "attnhead", counted)
    with emulator.emulating(80):
        found = caches.in_steps(model, cache, given, [1] * 4)
    models.assert_near(found, expected, 1e-3 if how == "int8" else 2e-5)
    levelling = ["aten::mul.Tensor", "aten::addcmul"] * (how == "int8" and is_watched)
    for layer in range(3):
        assert STEP + levelling in by_layer[layer::3], by_layer
