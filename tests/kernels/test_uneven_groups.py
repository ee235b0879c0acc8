"""Groups of heads in different sizes, as pruning leaves them."""

import pytest
import torch

import attnhead_ext as ah
from attnhead_ext import autograd, spec
from attnhead_ext._accuracy import inference_errors
from pages import reference, scatter
from targets import CPU_TARGETS, EVERY_TARGET, assert_passed, on, one_dtype_per_kernel

each_map = pytest.mark.parametrize(
    "kv_of_head", [[0, 0, 0, 1, 2, 2], [0, 1, 1], [0] * 40 + [1] * 23 + [2]], ids=len
)


@on(EVERY_TARGET)
@one_dtype_per_kernel(torch.bfloat16)
@each_map
@pytest.mark.parametrize("queries", [1, 3, 20])
def test_each_head_reads_its_own_kv_head(target, dtype, kv_of_head, queries):
    heads = (len(kv_of_head), kv_of_head[-1] + 1)
    inputs = target.qkv(queries, 530 if queries == 1 else 70, 16, dtype, heads=heads, batch=[2])
    options = {"causal": True, "sinks": target.randn(heads[0])}
    problem = spec.describe(*inputs, None, group_ends=spec.group_ends(kv_of_head), **options)
    assert autograd.with_usable_groups(problem) is problem

    def copied(q, k, v):
        k, v = k[:, kv_of_head], v[:, kv_of_head]
        return ah.reference.attention(q, k, v, return_lse=True, **options)

    assert_passed(inference_errors(autograd.attend(problem, True), copied, inputs))


@one_dtype_per_kernel(torch.float16)
@each_map
@pytest.mark.parametrize("queries", [1, 12])
def test_in_pages(target, dtype, kv_of_head, queries):
    heads = (len(kv_of_head), kv_of_head[-1] + 1)
    q, k, v = target.qkv(queries, 90, 16, dtype, heads=heads, batch=[1])
    paged = scatter(k, v, [[90, 20, 65][: heads[1]]])
    *_, table, lengths = given = paged.arguments.values()
    pages = spec.Pages(*(x[:, None] for x in list(given)[:2]), table, lengths, None, None)
    problem = spec.describe(q, k, v, None, causal=True, group_ends=spec.group_ends(kv_of_head))
    found = autograd.attend_paged(problem._replace(**pages._asdict()), True)
    paged.k, paged.v, paged.lengths = (x[:, kv_of_head] for x in (k, v, paged.lengths))
    assert_passed(inference_errors(found, lambda q: reference(q, paged, causal=True), [q]))


@on(CPU_TARGETS[:1])
@pytest.mark.parametrize(("heads", "trains"), [(3, True), (65, False)])
def test_training_and_too_many_heads_get_copies(target, heads, trains):
    kv_of_head = [0] * (heads - 1) + [1]
    q, k, v = target.qkv(2, 9, 8, torch.float32, heads=(heads, 2))
    q.requires_grad_(trains)
    problem = spec.describe(q, k, v, None, group_ends=spec.group_ends(kv_of_head))
    usable = autograd.with_usable_groups(problem)
    assert usable.group_ends == 0
    assert torch.equal(usable.v, v[kv_of_head])


@on(CPU_TARGETS[:1])
@pytest.mark.parametrize("group_ends", [0b011, 0b100])
def test_the_binding_refuses_a_map_that_does_not_fit(target, group_ends):
    inputs = target.qkv(2, 9, 8, torch.float32, heads=(3, 2))
    with pytest.raises(ValueError, match="group_ends deals out"):
        autograd.attend(spec.describe(*inputs, None, group_ends=group_ends), False)
