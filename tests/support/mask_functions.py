"""Functions for masks and scores as people write them, and what they stand for."""

import torch
from torch.nn.attention.flex_attention import and_masks, or_masks


def mask_functions(device="cpu"):
    """For up to 400 tokens, a batch of 2 and 4 heads."""
    token = torch.arange(400, device=device)
    documents = torch.stack([(token > 70).long() + (token > 71) + (token > 200), token // 150])
    prefixes = torch.tensor([40, 130], device=device)
    ancestors = torch.eye(400, dtype=torch.bool, device=device)
    for node in range(1, 400):
        ancestors[node] |= ancestors[(node - 1) // 3]

    def causal(b, h, i, j):
        return i >= j

    return {
        "documents": and_masks(causal, lambda b, h, i, j: documents[b, i] == documents[b][j]),
        "prefix": or_masks(causal, lambda b, h, i, j: j < prefixes[b]),
        "dilated": lambda b, h, i, j: ((i - j).abs() < 90) & ((i - j) % (h + 1) == 0),
        "neighbours": lambda b, h, i, j: (
            ((i // 20 - j // 20).abs() < 3) & (abs(i % 20 - j % 20) < 3)
        ),
        "tree": lambda b, h, i, j: ancestors[i, j],
        "some see nothing": lambda b, h, i, j: (i % 70 > 3) & (j > 40),
    }


MASKS = list(mask_functions())


def written_out(function, sizes, device="cpu", scores=None):
    """The same by broadcasting, one batch entry and head at a time."""
    i, j = (torch.arange(n, device=device) for n in sizes[2:])

    def one(b, h):
        first = () if scores is None else (scores[b, h],)
        return function(*first, i.new_tensor(b), i.new_tensor(h), i[:, None], j).expand(sizes[2:])

    return torch.stack([torch.stack([one(b, h) for h in range(sizes[1])]) for b in range(sizes[0])])
