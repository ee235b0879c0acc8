"""The heads of a model that is split over ranks: torchrun --nproc-per-node 2 sharded_model.py"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnhead_ext as ah

NAME = "distilbert/distilgpt2"
TEXTS = ["The ferry left at six. The ferry left at six.", "A red kite flew. A red kite flew."]

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

model: Any = AutoModelForCausalLM.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)
for module in (*model.transformer.h, model):
    fully_shard(module, mesh=mesh)

# Every rank makes the same calls. For importance, each brings examples of its own.
heads = ah.attach(model)
induction = heads.scan()["induction"].top(3)
own = tokenizer(TEXTS[dist.get_rank() % len(TEXTS)], return_tensors="pt")
importance = heads.importance(own)
if dist.get_rank() == 0:
    print("Induction heads:", *induction)
    print(importance)

dist.destroy_process_group()
