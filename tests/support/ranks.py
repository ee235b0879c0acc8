"""Checks that every rank of a gloo group runs: `torchrun --nproc-per-node N ranks.py`."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import attnhead_ext as ah
from attnhead_ext._unfused import staged_attention
from attnhead_ext.distributed import (
    _ring,
    gather_tokens,
    ring_attention,
    shard_tokens,
    tensor_parallel,
)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_gradients(out, leaves):
    return [out, *torch.autograd.grad(out.sin().sum(), leaves)]


def from_all(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, x)
    return found


def check_dtensors_need_no_communication(ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for dim, heads, kv_heads in [(1, 8, 4), (1, 5, 5), (1, 3, 3), (0, 6, 3)]:
        whole = [randn(5, heads, 9, 8), *(randn(5, kv_heads, 11, 8) for _ in "kv")]
        for attend in (ah.attention, staged_attention, ah.scaled_dot_product_attention):
            is_drop_in = attend is ah.scaled_dot_product_attention
            options = {"is_causal": True, "enable_gqa": True} if is_drop_in else {"causal": True}
            shards = [distribute_tensor(x, mesh, [Shard(dim)]) for x in whole]
            with CommDebugMode() as traffic:
                out = attend(*shards, **options)
                grads = torch.autograd.grad(out, shards, out.detach().cos())
            assert traffic.get_total_counts() == 0
            assert all(x.placements == (Shard(dim),) for x in (out, *grads))
            expected = with_gradients(attend(*whole, **options), whole)
            assert_close([x.full_tensor() for x in (out, *grads)], expected)


def check_dtensors_with_options(ranks):
    mesh = init_device_mesh("cpu", (2, ranks // 2))
    whole = [randn(4, 4, 9, 8), randn(4, 1, 9, 8), randn(4, 1, 9, 8), randn(9, 9), randn(4)]
    options = {"alibi_slopes": torch.rand(4), "kv_lengths": torch.tensor([9, 2, 0, 5])}

    def attend(q, k, v, bias, sinks):
        return ah.attention(q, k, v, bias, sinks=sinks, **options)

    placements = [[Shard(1), Shard(0)]] + [[Replicate(), Replicate()]] * 4
    shards = [distribute_tensor(x, mesh, p) for x, p in zip(whole, placements, strict=True)]
    found = [x.full_tensor() for x in with_gradients(attend(*shards), shards)]
    assert_close(found, with_gradients(attend(*whole), whole))


def check_dtensors_that_are_refused(ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    q, k = (distribute_tensor(randn(2, heads, 8, 4), mesh, [Shard(1)]) for heads in (12, 3))
    with pytest.raises(ValueError, match="a group would be split"):
        ah.attention(q, k, k)
    q = q.redistribute(mesh, [Shard(2)])
    with pytest.raises(ValueError, match="ring_attention"):
        ah.attention(q, q, q)


def check_ranks_drop_different_weights(ranks):
    """All have the same generator state, and the same inputs."""
    q, eye = torch.zeros(1, ranks, 16, 16), torch.eye(16).repeat(1, ranks, 1, 1)
    mesh = init_device_mesh("cpu", (ranks,))
    shards = [distribute_tensor(x, mesh, [Shard(1)]) for x in (q, q, eye)]
    split_heads = ah.attention(*shards, dropout_p=0.5).to_local()
    for own in (split_heads, ring_attention(q, q, eye, dropout_p=0.5)):
        assert len({str(x.tolist()) for x in from_all(own)}) == ranks


def check_tensor_parallel(ranks):
    for heads, options in [(4, {}), (3, {"add_bias_kv": True}), (6, {"dropout": 0.4})]:
        whole = ah.MultiheadAttention(24, heads, dtype=torch.float64, **options)
        torch.nn.init.normal_(whole.out_proj.bias)
        shard, x, bias = tensor_parallel(whole), randn(7, 2, 24), randn(2 * heads, 7, 7)
        assert sum(from_all(list(shard.heads)), []) == list(range(heads))  # noqa: RUF017
        for shown in [{"need_weights": False}, {}, {"average_attn_weights": False}]:
            results = []
            for module in (shard, whole):
                torch.manual_seed(0)
                outs = [
                    y.flatten() for y in module(x, x, x, attn_mask=bias, **shown) if y is not None
                ]
                leaves = [x, bias, module.out_proj.bias, module.out_proj.weight]
                results.append(with_gradients(torch.cat(outs), leaves))
            own = results[1][-1].unflatten(1, (heads, -1))[:, list(shard.heads)].flatten(1)
            assert_close(results[0], [*results[1][:-1], own])
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            out, _ = shard(x, x, x, need_weights=False)
            assert all_reduce.call_count == 1
            out.sum().backward()
            assert all_reduce.call_count == 2


def check_ring(ranks):
    for tokens in (64, 37, 3):
        for options in ({}, {"causal": True}, {"causal": True, "softcap": 0.7, "scale": 0.3}):
            whole = [randn(2, 4, tokens, 8), randn(2, 2, tokens, 8), randn(2, 2, tokens, 5)]
            shards = [shard_tokens(x) for x in whole]
            found = with_gradients(ring_attention(*shards, **options), shards)
            expected = with_gradients(ah.reference.attention(*whole, **options), whole)
            assert_close([gather_tokens(x) for x in found], expected)


def check_ring_in_bfloat16_and_in_a_subgroup(ranks):
    group, _ = dist.new_subgroups(ranks // 2)
    whole = [randn(2, 50, 16).bfloat16() for _ in "qkv"]
    shards = [shard_tokens(x, group=group) for x in whole]
    found = with_gradients(ring_attention(*shards, causal=True, group=group), shards)
    expected = with_gradients(ah.attention(*whole, causal=True), whole)
    assert_close([gather_tokens(x, group=group) for x in found], expected, rtol=0.02, atol=0.03)


def check_ring_drops_the_same_weights_in_backward(ranks):
    """With the identity for V, the output is the pattern."""
    tokens = 4 * ranks
    q, k = (shard_tokens(randn(tokens, 8)) for _ in "qk")
    v = shard_tokens(torch.eye(tokens, dtype=torch.float64)).requires_grad_()
    pattern = ring_attention(q, k, v, causal=True, dropout_p=0.5)
    (grad_v,) = torch.autograd.grad(pattern, v, v.detach())
    assert_close(gather_tokens(grad_v), gather_tokens(pattern).T)


def check_ring_balances_causal_work(ranks):
    x = shard_tokens(randn(1, 16 * ranks, 4))
    with mock.patch.object(_ring, "attend", wraps=_ring.attend) as attend:
        ring_attention(x, x, x, causal=True)
    blocks = [call.args[0] for call in attend.call_args_list]
    pairs = [b.q.shape[-2] * b.k.shape[-2] // (1 + b.causal) for b in blocks]
    assert from_all(pairs) == [[128] * ranks] * ranks


def check_ring_refuses_on_every_rank(ranks):
    x = randn(1, 2 + 4 * dist.get_rank(), 4)
    with pytest.raises(ValueError, match="where shard_tokens gives"):
        ring_attention(x, x, x, causal=True)
    with pytest.raises(ValueError, match=r"q is .* on rank 1"):
        ring_attention(x.mT, x.mT, x.mT)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(dist.get_world_size())
            print("passed", name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
