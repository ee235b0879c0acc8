"""Twelve AttentionHeads, loaded with GPT-2's weights, against that model's own layer."""

import pytest
import torch

import attnhead_ext as ah
import models

MODEL, LAYER, HEADS, D_HEAD = models.GPT2, 5, 12, 64
TEXT = (
    "The ferry left the harbour at six, an hour before the fog came in. By the time the harbour "
    "master reached his office, the ferry had passed the lighthouse, and the lighthouse keeper had "
    "written its name in the log. Nobody on the quay could see it any more, but they could hear "
    "its horn, and they stood and listened until the horn was lost among the gulls."
)


@pytest.fixture(scope="module")
def layer():
    """The layer's attention module, with what it received and gave in a real training step."""
    tokenizer, model = models.tokenizer(MODEL), models.pretrained(MODEL)
    attention, seen = model.transformer.h[LAYER].attn, {}

    def record(_module, inputs, outputs):
        seen.update(x=inputs[0], out=outputs[0], pattern=outputs[1])
        inputs[0].retain_grad()
        outputs[0].retain_grad()

    attention.register_forward_hook(record)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    model.eval()(tokens, labels=tokens).loss.backward()
    return attention, seen


def split_heads(joined):
    """[..., 3 * d_model] -> {"Q": [heads, ..., d_head], "K": ..., "V": ...}"""
    per_head = joined.unflatten(-1, (3, HEADS, D_HEAD)).movedim((-3, -2), (0, 1))
    return dict(zip("QKV", per_head, strict=True))


def per_head_tensors(weight, bias, head):
    return {
        f"{kind}_{name}": parts[head]
        for kind, joined in (("W", weight), ("b", bias))
        for name, parts in split_heads(joined).items()
    }


def assert_near(found, expected, size=None):
    size = expected.abs().max().item() if size is None else size
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2e-5 * size)


def test_heads_reproduce_a_layer_forward_and_backward(target, layer):
    attention, seen = layer
    joined, mix = attention.c_attn, attention.c_proj
    heads = [ah.AttentionHead(HEADS * D_HEAD, D_HEAD, causal=True, bias=True) for _ in range(HEADS)]
    for index, head in enumerate(heads):
        head.load_state_dict(per_head_tensors(joined.weight, joined.bias, index))
        head.to(target.device)

    x = seen["x"].detach().to(target.device).requires_grad_()
    out = torch.cat([head(x) for head in heads], -1).cpu() @ mix.weight.detach() + mix.bias.detach()
    out.backward(seen["out"].grad)

    assert_near(out, seen["out"])
    assert_near(x.grad, seen["x"].grad)
    for index, head in enumerate(heads):
        assert_near(head.pattern(x), seen["pattern"][:, index])
        grads = per_head_tensors(joined.weight.grad, joined.bias.grad, index)
        for name, parameter in head.named_parameters():
            # b_K shifts all of a row's scores alike, so its gradient is only rounding noise.
            size = grads["b_Q"].abs().max().item() if name == "b_K" else None
            assert_near(parameter.grad, grads[name], size)
