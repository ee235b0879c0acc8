"""Dense K and V scattered into pages, with garbage wherever nothing may be read."""

from dataclasses import dataclass

import torch

import attnhead_ext as ah
from attnhead_ext._accuracy import inference_errors
from targets import assert_passed


@dataclass
class Paged:
    arguments: dict  # of attention_paged, but for q
    k: torch.Tensor  # [batch, kv heads, keys, dim]: the values that the pages stand for
    v: torch.Tensor
    lengths: torch.Tensor  # [batch, kv heads]


def scatter(k, v, lengths, page_size=16, int8=False):
    """`lengths` is [batch] for shared pages, or [batch, kv heads] for each head's own."""
    device, lengths = k.device, torch.as_tensor(lengths)
    most = -(-k.shape[2] // page_size) + 1
    per_head = lengths.view(len(k), -1).expand(k.shape[:2])
    is_used = (torch.arange(most * page_size) < per_head[..., None]).to(device)
    table = torch.randperm(lengths.numel() * most + 3)[3:].view(*lengths.shape, most)

    def pool(tokens, garbage):
        padded = tokens.new_full((*is_used.shape, *tokens.shape[3:]), garbage)
        padded[is_used] = tokens[is_used[..., : tokens.shape[2]]]
        pages = padded.unflatten(2, (most, page_size))
        pages = pages.transpose(1, 2) if lengths.ndim == 1 else pages
        pool = pages.new_full((table.numel() + 3, *pages.shape[table.ndim :]), garbage)
        pool[table] = pages
        return pool

    arguments, dense = {}, []
    for name, x in (("k", k), ("v", v)):
        if int8:
            scales = x.abs().amax(-1).float() / 127
            integers = (x / scales[..., None]).round().clamp(-127, 127).to(torch.int8)
            arguments[f"{name}_scales"] = pool(scales, torch.nan)
            arguments[f"{name}_pages"] = pool(integers, 77)
            dense.append(integers.double() * scales[..., None])
        else:
            arguments[f"{name}_pages"] = pool(x, torch.nan)
            dense.append(x)
    unused = torch.arange(most) * page_size >= lengths[..., None]
    arguments["page_table"] = table.masked_fill(unused, -(2**30)).to(device)
    arguments["kv_lengths"] = lengths.to(device)
    return Paged(arguments, *dense, per_head)


def reference(q, paged, **options):
    """Head by head, each on the keys that it has. Returns the output and the lse."""
    group, outs = q.shape[1] // paged.k.shape[1], []
    for row, head in torch.cartesian_prod(*map(torch.arange, q.shape[:2])).tolist():
        kv = (row, head // group)
        k, v = (x[kv][None, : paged.lengths[kv]].to(q.dtype) for x in (paged.k, paged.v))
        own = {name: x[[head]] if torch.is_tensor(x) else x for name, x in options.items()}
        outs.append(ah.reference.attention(q[row, [head]], k, v, return_lse=True, **own))
    return tuple(torch.cat(x).unflatten(0, q.shape[:2]) for x in zip(*outs, strict=True))


def assert_paged_accurate(q, paged, **options):
    found = ah.attention_paged(q, **paged.arguments, return_lse=True, **options)
    assert_passed(inference_errors(found, lambda q: reference(q, paged, **options), [q]))
