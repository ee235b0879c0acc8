"""Tools on models that lie on two ranks: `torchrun --nproc-per-node 2 model_ranks.py FOLDER`."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import attnhead_ext as ah
import models
from spread import assert_same_results, results


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(48)
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(48, 48) for _ in range(6))

    def forward(self, x):
        q, k, v = (
            f(self.norm(x)).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(out.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm(x)).relu())


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(97, 48), nn.ModuleList(Block() for _ in range(3))
        self.norm, self.unembed = nn.RMSNorm(48), nn.Linear(48, 97)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.unembed(self.norm(x))


def with_fsdp(model, blocks):
    for module in (*blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def own_results(model):
    given = {"input_ids": models.batch()["input_ids"]}
    return results(ah.attach(model, given), model, given)


def llama_results(model):
    return results(ah.attach(model), model, models.batch("left"))


def check_fsdp():
    expected, model = llama_results(models.small("llama")), models.small("llama")
    assert_same_results(llama_results(with_fsdp(model, model.model.layers)), expected)
    model(**(batch := models.batch()), labels=batch["input_ids"]).loss.backward()
    assert all(x.grad is not None for x in model.parameters())
    with pytest.raises(NotImplementedError, match="sharded"):
        ah.attach(model).prune("0.0")
    model = Own()
    assert_same_results(own_results(with_fsdp(model, model.blocks)), own_results(Own()))


def check_transformers_tensor_parallelism():
    if dist.get_rank() == 0:
        models.small("qwen2").save_pretrained(sys.argv[1])
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=2, tp_plan="auto")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        sys.argv[1], distributed_config=config
    )
    assert model.model.layers[0].self_attn.q_proj.weight.to_local().shape == (24, 48)
    assert_same_results(llama_results(model), llama_results(models.small("qwen2")))


def check_torchs_tensor_parallelism():
    expected = own_results(Own())
    for is_local, attaches_first in [(True, False), (True, True), (False, False)]:
        model = Own()
        if attaches_first:
            own_results(model)
        plan = {name: ColwiseParallel(use_local_output=is_local) for name in ("q", "k", "v", "up")}
        for block in model.blocks:
            rows = {name: RowwiseParallel() for name in ("out", "down")}
            parallelize_module(block, init_device_mesh("cpu", (2,)), plan | rows)
        assert_same_results(own_results(model), expected)


def check_importance_is_of_all_ranks_examples():
    batches = [{name: x[[row]] for name, x in models.batch("left").items()} for row in range(3)]
    expected, own = (
        ah.attach(models.small("llama")).importance(batches),
        batches[dist.get_rank() :: 2],
    )
    sharded, wrapped = (
        models.small("llama"),
        nn.parallel.DistributedDataParallel(models.small("llama")),
    )
    for model in (with_fsdp(sharded, sharded.model.layers), wrapped, wrapped.module):
        table = ah.attach(model).importance(own)
        models.assert_near(table + 0, expected + 0)
        assert "over 3 examples" in table.note
    with pytest.raises(NotImplementedError, match="DistributedDataParallel"):
        ah.attach(wrapped.module).prune("0.0")
    for _ in range(2):
        wrapped(**own[0]).logits.sum().backward()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print("passed", name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
