"""Models of every make, each with an input, and with the weights that its heads write through."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnhead_ext as ah
import models
from gpt import GPT


class Case(NamedTuple):
    model: nn.Module
    example: Any
    run: Callable  # from the model, or a copy, to one tensor
    projection: Callable  # from a layer's module and the model, to its output projection


class CheckpointedGPT(GPT):
    reentrant = None

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            is_off = self.reentrant is None
            x = block(x) if is_off else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.unembed(self.norm(x))


class WithAMethod(nn.MultiheadAttention):
    def step(self, x):
        return self(x, x, x)


def small_gpt(kind=CheckpointedGPT):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(models.VOCABULARY, 40, width=48, layers=3, heads=6)


def tokens(count=14):
    return models.batch(tokens=count)["input_ids"]


def gpt():
    return Case(small_gpt(GPT), tokens(), lambda x: x(tokens()), lambda x, _: x.out)


def transformer(batch_first=True):
    model = nn.Transformer(24, 4, 2, 2, 32, dropout=0, batch_first=batch_first)
    source, target = (torch.randn((2, n, 24) if batch_first else (n, 2, 24)) for n in (7, 5))
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    example = {"src": source, "tgt": target, "tgt_mask": model.generate_square_subsequent_mask(5)}
    example |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    return Case(model, example, lambda x: x(**example), lambda x, _: x.out_proj)


def our_encoder():
    layer = nn.TransformerEncoderLayer(24, 4, 32, dropout=0, batch_first=True)
    layer.self_attn = ah.MultiheadAttention(24, 4, batch_first=True)
    x = torch.randn(2, 7, 24)
    return Case(nn.TransformerEncoder(layer, 2), x, lambda model: model(x), lambda x, _: x.out_proj)


def vit():
    import timm

    sizes = {"img_size": 32, "embed_dim": 24, "depth": 2, "num_classes": 5}
    model, images = timm.create_model("vit_tiny_patch16_224", **sizes), torch.randn(2, 3, 32, 32)
    return Case(model, images, lambda x: x(images), lambda x, _: x.proj)


def lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, given = peft.get_peft_model(models.small("llama"), config), models.batch("right")
    return Case(model, given, lambda x: models.real_logits(x, given), lambda x, _: x.o_proj)


def sentences():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["The ferry left at six.", "Fog."]
    features = dict(models.tokenizer(name)(texts, padding=True, return_tensors="pt"))
    model = SentenceTransformer(name, device="cpu", model_kwargs={"attn_implementation": "eager"})
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0

    def projection(attention, model):
        return next(x for x in model.modules() if getattr(x, "self", 0) is attention).output.dense

    return Case(model, features, lambda x: x(dict(features))["sentence_embedding"], projection)


CASES = {
    "gpt": gpt,
    "transformer": transformer,
    "tokens first": lambda: transformer(batch_first=False),
    "our encoder": our_encoder,
    "timm": vit,
    "peft": lora,
    "sentence transformer": sentences,
}


def case(name):
    torch.manual_seed(0)
    return CASES[name]()


def gradients(model, out):
    """`out`, and then the gradients of a loss on it, as one vector."""
    model.zero_grad()
    out.mul(3).sin().sum().backward()
    return out.detach(), torch.cat(
        [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    )


def assert_same_step(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        models.assert_near(ours, theirs)
