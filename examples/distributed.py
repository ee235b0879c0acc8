"""Attention split over heads, and over tokens: torchrun --nproc-per-node 2 distributed.py"""

import os

import torch
import torch.distributed as dist

import attnhead_ext as ah
from attnhead_ext.distributed import gather_tokens, ring_attention, shard_tokens, tensor_parallel


def report(what: str, found: torch.Tensor, alone: torch.Tensor) -> None:
    if dist.get_rank() == 0:
        print(f"{what}: largest difference {(found - alone).abs().max():.1e} from one process")


if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_default_device("cuda")
dist.init_process_group("nccl" if torch.get_default_device().type == "cuda" else "gloo")
torch.manual_seed(0)  # every rank starts from the same weights and inputs

layer, x = ah.MultiheadAttention(512, 8, batch_first=True), torch.randn(2, 256, 512)
own_heads = tensor_parallel(layer)
report("heads", *(m(x, x, x, need_weights=False, is_causal=True)[0] for m in (own_heads, layer)))

q, k, v = torch.randn(3, 1, 8, 4096, 64, requires_grad=True)
out = ring_attention(shard_tokens(q), shard_tokens(k), shard_tokens(v), causal=True)
out.sum().backward()
report("tokens", gather_tokens(out), ah.attention(q, k, v, causal=True))

dist.destroy_process_group()
