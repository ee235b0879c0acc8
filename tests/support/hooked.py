"""Eager attention with a plain hook at every site, to compare patching with."""

from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
import transformers
from transformers.masking_utils import eager_mask

import attnhead_ext as ah
import models

SITES = ["q", "k", "v", "pattern", "out"]


def _attention(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **options):
    def hook(site, x):
        return module.plain_hook(site, x.transpose(1, 2)).transpose(1, 2)

    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = hook("q", q), hook("k", k), hook("v", v)
    scores = q @ k.mT * (scaling or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores + sum(x for x in (mask, options.get("position_bias")) if x is not None)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux[:, None, None].expand(*scores.shape[:3], 1)], 3)
    pattern = hook("pattern", scores.softmax(-1)[..., : k.shape[2]])
    return hook("out", pattern @ v).transpose(1, 2).contiguous(), None


class Pair:
    """A small model in float64, attached and with plain hooks; an input and a source."""

    def __init__(self, kind, side="none", tokens=14):
        changes = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
        transformers.AttentionInterface.register("hooked", _attention)
        transformers.AttentionMaskInterface.register("hooked", eager_mask)
        self.model, self.plain = (
            models.small(kind, x, torch.float64, **changes) for x in ("eager", "hooked")
        )
        self.heads, self.inputs = ah.attach(self.model), models.inputs(self.model, side)
        if kind in ("vit", "dinov2"):
            self.inputs = {"pixel_values": self.inputs["pixel_values"].double()}
            self.source = {"pixel_values": self.inputs["pixel_values"].flip(2)}
            self.real = torch.ones(3, 17, dtype=torch.bool)
            return
        self.inputs |= models.batch("none", tokens)
        self.real = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 3], [tokens - 5]])
        self.real = {"none": self.real | True, "left": self.real.flip(1), "right": self.real}[side]
        self.inputs["attention_mask"] = self.real.long()
        self.source = self.inputs | {"input_ids": self.inputs["input_ids"].clone()}
        self.source["input_ids"][:, 6:8] = 90

    def run(self, given, edit=lambda layer, depth, site, x: x):
        """The outputs, and each site's values, [batch, tokens, heads, dim], by those three."""
        seen, calls = {}, Counter()
        for layer, path in enumerate(self.heads.layers):

            def hook(site, x, layer=layer):
                calls[layer, site] += 1
                place = (layer, calls[layer, site] - 1, site)
                seen[place] = edit(*place, x)
                return seen[place]

            self.plain.get_submodule(path).plain_hook = hook
        return self.plain(**given), seen

    def score(self, edit=lambda layer, depth, site, x: x, given=None):
        return metric(self.run(given or self.inputs, edit)[0], self.inputs).mean()

    def table(self, of_head):
        layers = range(len(self.heads.layers))
        return torch.tensor([[of_head(x, head).item() for head in range(6)] for x in layers])

    @contextmanager
    def with_mlps_held(self):
        """Each gives what it gave in the first run inside."""
        ends, held = (".mlp", ".ffn", ".intermediate"), {}
        with ExitStack() as stack:
            for path, module in self.plain.named_modules():
                if path.endswith(ends):
                    hook = module.register_forward_hook(lambda x, _, out: held.setdefault(x, out))
                    stack.enter_context(hook)
            yield


def metric(outputs, inputs):
    """Of every real token's logits, and not linear in them."""
    values = outputs.logits.log_softmax(-1)[..., 1]
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return values if values.ndim == 1 else (values * real).sum(1)


def replacing(heads, site, values, tokens=None):
    """An edit for these (layer, head) pairs, with a run's `values` or a function of the own."""

    def edit(layer, depth, own_site, x):
        chosen = torch.tensor([(layer, head) in heads for head in range(6)])[:, None]
        if own_site != site or not chosen.any():
            return x
        chosen = chosen if tokens is None else chosen & tokens[..., None, None]
        return (values(x) if callable(values) else values[layer, depth, site]).where(chosen, x)

    return edit


def in_turn(*edits):
    def edit(layer, depth, site, x):
        for one in edits:
            x = one(layer, depth, site, x)
        return x

    return edit


def all_but(*heads):
    return {(layer, head) for layer in range(9) for head in range(6)} - set(heads)


def at_indices(real, indices):
    chosen = torch.zeros_like(real)
    for row, own in enumerate(real):
        chosen[row, own.nonzero()[:, 0][indices]] = True
    return chosen
