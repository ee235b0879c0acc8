"""What a cache holds, counted from its tensors."""

import gc

import pytest
import torch

import attnhead_ext as ah
import caches
import models

TOKENS, DIM = 2000, 64
FULL = 3 * 2 * TOKENS * 2 * DIM * 4  # layers, KV heads, tokens, K and V, dim, float32


@pytest.fixture(scope="module")
def model():
    return models.small("llama", head_dim=DIM, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def heads(model):
    return ah.attach(model)


@pytest.fixture(scope="module")
def given():
    return {name: x[:1] for name, x in models.batch("none", TOKENS + 100).items()}


def bytes_reached_from(*roots):
    """Of every tensor that these keep alive."""
    storages, seen, pending = {}, set(), list(roots)
    while pending:
        if id(x := pending.pop()) in seen or isinstance(x, type | type(gc) | type(lambda: 0)):
            continue
        seen.add(id(x))
        if isinstance(x, torch.Tensor):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(x)
    return sum(storages.values())


@pytest.mark.parametrize("keep", [1, 0.25, 0.125])
def test_compression_frees_the_rest(heads, given, keep):
    context = given["input_ids"][:, :TOKENS]
    cache, in_int8 = (heads.compress(context, keep, dtype=x) for x in (None, torch.int8))
    assert cache.nbytes + context.nbytes == pytest.approx(bytes_reached_from(cache), rel=0.001)
    assert keep * FULL < cache.nbytes < 1.15 * keep * FULL
    assert cache.nbytes > 3.5 * in_int8.nbytes
    assert cache.kept.mean() == pytest.approx(keep)


def test_with_whole_the_full_cache_never_exists(model, heads, given, monkeypatch):
    cache, sizes = heads.cache(whole=["1.0"], window=64), []
    attend = ah.autograd.attend_paged

    def watching(problem, **options):
        sizes.append(problem.k.nbytes + problem.v.nbytes)
        return attend(problem, **options)

    monkeypatch.setattr(ah.autograd, "attend_paged", watching)
    caches.in_steps(model, cache, given, [TOKENS])
    assert max(sizes) < 0.75 * FULL / 3
    share = (1 + 5 * 68 / TOKENS) / 6
    assert cache.kept.mean() == pytest.approx(share)
    assert cache.kept[1].tolist() == pytest.approx([1] * 3 + [68 / TOKENS] * 3)
    assert share * FULL < bytes_reached_from(cache) < 1.15 * share * FULL


def test_a_window_does_not_grow_in_generation(model, heads, given):
    cache = heads.cache(whole=[], window=32)
    caches.in_steps(model, cache, given, [100, *[1] * 40])
    before = cache.nbytes
    caches.in_steps(model, cache, given, [1] * 200)
    assert cache.nbytes == before


def test_a_cache_grows_in_place(model, heads, given):
    cache, places = heads.cache(), set()
    caches.in_steps(model, cache, given, [TOKENS])
    for _ in range(100):
        caches.in_steps(model, cache, given, [1])
        places.add(cache.layers[0].table.pool.pages.k.data_ptr())
    assert len(places) == 1


def test_copies_share_the_context_and_give_their_own_pages_back(model, heads, given):
    cache = heads.compress(given["input_ids"][:, :TOKENS], keep=0.5)
    alone, copies = cache.nbytes, [cache.copy() for _ in range(8)]
    for own in copies:
        caches.in_steps(model, own, given, [30])
    assert 1.2 * alone < bytes_reached_from(cache, copies) < 1.6 * alone
    del own, copies
    assert cache.copy().nbytes < 1.01 * alone
