"""What a cache must give: the model on the whole text at once, with the dropped keys masked."""

import copy

import torch
import transformers

import attnhead_ext as ah


def positions_of(real):
    return (real.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def in_steps(model, cache, given, steps):
    """The logits of as many more tokens at a time as `steps` says."""
    ids, real, logits = given["input_ids"], given["attention_mask"], []
    for count in steps:
        own = slice(start := cache.get_seq_length(), start + count)
        positions = positions_of(real)[:, own]
        outputs = model(
            ids[:, own],
            attention_mask=real[:, : own.stop],
            position_ids=positions,
            past_key_values=cache,
        )
        logits.append(outputs.logits)
    return torch.cat(logits, 1)[real[:, own.stop - sum(steps) : own.stop].bool()]


def rounded_to_int8(x):
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return ((x.float() / scales).round().to(x.dtype) * scales).nan_to_num(0)


def reference_model(model, real, hides=None, rounds_from=None, cache=None):
    """A copy of an unpruned model, on the pure-Python head.

    `hides(layer)` is True where a key is hidden, [batch, kv heads, queries, keys]. Queries from
    position `rounds_from` on see K and V rounded to int8, K with the channels' scales of `cache`.
    """

    def attention(module, q, k, v, _mask, scaling=None, sliding_window=None, **options):
        visible = real.bool()[:, None, None].expand(*k.shape[:3], -1)
        visible = visible if hides is None else visible & ~hides(module.layer_idx)
        visible = visible.repeat_interleave(q.shape[1] // k.shape[1], 1)
        own = {"softcap": options.get("softcap"), "sinks": options.get("s_aux"), "scale": scaling}
        own["window"] = None if sliding_window is None else (sliding_window - 1, 0)
        out = ah.reference.attention(q, k, v, visible, causal=True, **own)
        if rounds_from is not None:
            factors, shifts, _ = cache.layers[module.layer_idx].channels
            k, v = (rounded_to_int8(k * factors + shifts) - shifts) / factors, rounded_to_int8(v)
            rounded = ah.reference.attention(q, k, v, visible, causal=True, **own)
            out[:, :, rounds_from:] = rounded[:, :, rounds_from:]
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("masked_reference", attention)
    model = copy.deepcopy(model)
    model.set_attn_implementation("masked_reference")
    return model


@torch.no_grad()
def reference_logits(model, given, hides=None, rounds_from=None, start=0, cache=None):
    ids, real = given["input_ids"], given["attention_mask"]
    reference = reference_model(model, real, hides, rounds_from, cache)
    logits = reference(ids, position_ids=positions_of(real), use_cache=False).logits
    return logits[:, start:][real[:, start:].bool()]


def outside_the_window(model, real, whole, window, keep_first):
    """A `hides` for `Heads.cache` with these arguments."""
    heads = model.config.num_attention_heads
    kv_heads = getattr(model.config, "num_key_value_heads", heads)
    ranks = real.cumsum(1)[:, None, None]
    hidden = (ranks <= ranks.mT - window) & (ranks > keep_first)

    def hides(layer):
        is_whole = torch.tensor([f"{layer}.{head}" in whole for head in range(heads)])
        return hidden & ~is_whole.view(kv_heads, -1).any(1)[:, None, None]

    return hides


def held(cache):
    """For each layer, which tokens each KV head holds, [batch, kv heads, tokens seen]."""
    seen, layers = cache.get_seq_length(), []
    for table in (layer.table for layer in cache.layers):
        positions, lengths = table.positions(), table.pages().kv_lengths
        is_used = torch.arange(positions.shape[2]) < lengths[..., None]
        marks = torch.zeros(*lengths.shape, seen + 1, dtype=torch.bool)
        layers.append(marks.scatter(2, positions.where(is_used, seen), True)[..., :seen])
    return layers


def dropped_by(cache, tokens):
    """A `hides` for the queries that follow a compressed context, up to `tokens` in all."""
    seen, kept = cache.get_seq_length(), held(cache)
    follows = torch.arange(tokens)[:, None] >= seen
    dropped = [torch.nn.functional.pad(~x, (0, tokens - seen))[:, :, None] for x in kept]
    return lambda layer: dropped[layer] & follows
