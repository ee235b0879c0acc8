"""On a GPU, our code in a forward pass reads no tensor on the host and copies none from it."""

import traceback
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import any_models
import attnhead_ext as ah
import caches
import emulator
import models
from attnhead_ext.functional import _block_mask
from attnhead_ext.spec import select

PACKAGE = str(Path(ah.__file__).parent)
aten = torch.ops.aten


class Watcher:
    """Notes where our code did it. transformers makes a read of its own, which does not count."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def note(self, what):
        ours = [x for x in traceback.extract_stack() if x.filename.startswith(PACKAGE)]
        if ours and ours[-1].name != "sent_to":  # which copies from pinned memory
            self.found.add(f"{what} in {ours[-1].filename}:{ours[-1].lineno}")


class WaitingOperators(Watcher, TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is aten.index.Tensor:
            waits = any(x is not None and x.dtype == torch.bool for x in arguments[1])
        elif operator is aten.lift_fresh.default:  # a Python list has become a tensor
            waits = arguments[0].ndim > 0
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = not tags.isdisjoint(operator.tags)
        if waits:
            self.note(operator)
        return operator(*arguments, **options or {})


class WaitingMethods(Watcher, TorchFunctionMode):
    """Sees `tolist`, which is no operator, and the route that tensors take with no mode on."""

    READS = ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")

    def __torch_function__(self, function, types, arguments=(), options=None):
        if getattr(function, "__name__", None) in (*self.READS, "new_tensor", "tensor"):
            self.note(function.__name__)
        return function(*arguments, **options or {})


class MadeOnTheHost(Watcher, TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **options or {})
        if any(getattr(x, "is_cpu", False) and x.ndim > 0 for x in tree_leaves(results)):
            self.note(operator)
        return results


def padded(model):
    model(**{name: x.to(model.device) for name, x in models.batch("left").items()})


def packed(model):
    positions = torch.cat([torch.arange(3), torch.arange(11)]).to(model.device)
    ids = models.batch()["input_ids"][:1].to(model.device)
    model(ids, position_ids=positions[None], use_cache=False)


def with_offsets(model):
    offsets = torch.tensor([0, 3, 14], device=model.device)
    ids = models.batch()["input_ids"][:1].to(model.device)
    model(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def generating(model, cache_type=transformers.DynamicCache, **options):
    ids, real = (x.to(model.device) for x in models.batch("left").values())
    cache = cache_type(config=model.config, **options)
    steps = [slice(0, 12), slice(12, 13), slice(13, 14)]
    with torch.no_grad():
        outputs = [model(ids[:, x], real[:, : x.stop], past_key_values=cache) for x in steps]
    return torch.cat([output.logits for output in outputs], 1)[real.bool()]


def with_a_static_cache(model):
    return generating(model, transformers.StaticCache, max_cache_len=20)


def changed(model, change):
    heads, names = ah.attach(model), ["0.1", "0.2", "1.5", "2.0"]
    if change == "pruned":  # which leaves uneven groups
        heads.prune(names)
    if change in ("plain", "pruned"):
        return nullcontext()
    source = models.batch()["input_ids"][:1] if change != "zero" else None
    return heads.ablate(names, change, source=source)


each_run = pytest.mark.parametrize(
    "run", [padded, packed, with_offsets, generating, with_a_static_cache]
)
each_change = pytest.mark.parametrize("change", ["plain", "pruned", "zero", "mean", "patch"])


@pytest.mark.emulated
@each_run
@each_change
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_host_never_waits(run, change, dtype):
    model = models.small("qwen2", dtype=dtype)
    with emulator.emulating(80), changed(model, change):
        for watcher in (WaitingOperators(), WaitingMethods()):
            with watcher:
                run(model)
            assert not watcher.found


@pytest.mark.emulated
@pytest.mark.parametrize("how", ["full", "int8", "window", "compressed"])
def test_generation_from_our_caches_never_waits(how):
    model, given = models.small("qwen2"), models.batch("none", 60)
    given["attention_mask"][1, :21] = 0
    heads = ah.attach(model)
    heads.prune(["0.1"])
    if how == "compressed":
        cache = heads.compress({name: x[:, :30] for name, x in given.items()}, keep=0.5)
    else:
        options = {"int8": {"dtype": torch.int8}, "window": {"whole": ["1.0"], "window": 4}}
        caches.in_steps(model, cache := heads.cache(**options.get(how, {})), given, [30])
    for watcher in (WaitingOperators(), WaitingMethods()):
        with emulator.emulating(80), watcher:
            caches.in_steps(model, cache.copy(), given, [1, 17, 1])
        assert not watcher.found


@pytest.mark.emulated
def test_padding_that_a_window_cannot_wait_for_gives_nan():
    heads = ah.attach(model := models.small("llama"))
    given, cache = models.batch("none", 30), heads.cache(whole=[], window=4)
    given["attention_mask"][1, 20:25] = 0
    with emulator.emulating(80):
        caches.in_steps(model, cache, given, [20])
        logits = caches.in_steps(model, cache, given, [10])
    assert logits.isnan().all(1).tolist() == [False] * 10 + [True] * 5 + [False] * 10


@pytest.mark.emulated
@pytest.mark.parametrize("change", ["plain", "zero", "mean", "patch"])
def test_a_model_of_ones_own_never_waits_and_gives_the_cpus_results(change):
    model, ids = any_models.small_gpt(), any_models.tokens()
    ah.attach(model, ids)
    with changed(model, change):
        expected = model(ids)
    with emulator.emulating(80), changed(model, change):
        for watcher in (WaitingOperators(), WaitingMethods()):
            with watcher:
                found = model(ids)
            assert not watcher.found
            models.assert_near(found, expected)


@pytest.mark.emulated
@pytest.mark.parametrize("block_size", [128, 24])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_block_mask_waits_only_to_count_a_large_ones_blocks_once(
    block_size, is_large, monkeypatch
):
    def waits():
        expected, watchers = ah.flex_attention(q, q, q, block_mask=mask), WaitingOperators()
        with emulator.emulating(80), watchers, WaitingMethods() as methods:
            torch.testing.assert_close(ah.flex_attention(q, q, q, block_mask=mask), expected)
        return bool(watchers.found | methods.found)

    if is_large:
        monkeypatch.setattr(_block_mask, "_FEW_CELLS", 0)
    q = torch.randn(1, 2, 300, 16)
    mask = create_block_mask(lambda _b, _h, i, j: j <= i, None, None, 300, 300, "cpu", block_size)
    assert [waits(), waits()] == [is_large, False]
    mask.kv_num_blocks.fill_(mask.kv_indices.shape[-1])  # every block is now partial
    mask.full_kv_num_blocks.zero_()
    assert [waits(), waits()] == [is_large, False]


@pytest.mark.parametrize("watcher", [WaitingOperators, WaitingMethods])
def test_the_watchers_see_the_reads_that_are_free_on_the_cpu(watcher):
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with watcher() as watching:
        ah.attention_pattern(q, k, rows=[2, 0])
        ah.attention(q, k, v, kv_lengths=torch.ones(1).int())
    assert watching.found


@pytest.mark.parametrize("run", [padded, with_offsets, generating, with_a_static_cache])
@each_change
def test_nothing_is_made_on_another_device(run, change):
    model = models.small("qwen2").to("meta")
    if run in (generating, with_a_static_cache):
        ids = models.batch()["input_ids"].to("meta")
        static = transformers.StaticCache(model.config, max_cache_len=20)
        cache = transformers.DynamicCache(config=model.config) if run is generating else static

        def run(model):
            for piece in ids.split([13, 1], 1):
                model(piece, past_key_values=cache)

    with changed(model, change), torch.no_grad(), MadeOnTheHost() as watcher:
        run(model)
    assert not watcher.found


@pytest.mark.emulated
@each_change
@pytest.mark.parametrize("run", [generating, with_a_static_cache])
def test_the_ways_that_avoid_a_wait_give_the_cpus_results(run, change):
    results = []
    for device in (nullcontext(), emulator.emulating(80)):
        model = models.small("qwen2")
        with device, changed(model, change):
            results.append(run(model))
    models.assert_near(*results)


@pytest.mark.emulated
def test_a_pruned_module_with_dropout_and_a_mask_for_each_head():
    module = ah.MultiheadAttention(32, 4, dropout=0.1, batch_first=True)
    module.prune([1])
    x, mask = torch.randn(2, 5, 32), torch.randn(8, 5, 5)
    for watcher in (WaitingOperators(), WaitingMethods()):
        with emulator.emulating(80), watcher:
            module(x, x, x, attn_mask=mask)
        assert not watcher.found


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 4), max_size=12), st.integers(0, 2))
def test_select_is_indexing_by_a_list(indices, dim):
    tensor = torch.randn(5, 5, 5)
    expected = tensor.index_select(dim, torch.tensor(indices, dtype=torch.long))
    assert torch.equal(select(tensor, dim, indices), expected)
