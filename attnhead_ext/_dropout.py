"""Dropout's seeds, and in plain PyTorch the weights that the kernels keep for them.

csrc/common/dropout.h describes the scheme.
"""

import torch
from torch import Tensor

_LOW_16, _LOW_32 = 0xFFFF, 0xFFFFFFFF


def draw_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """One for each head, from torch's generator and on the device, so that graphs replay it."""
    return torch.randint(2**63 - 1, shape, device=device)


def factor(dropout_p: float) -> float:
    """What the kept weights are multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def kept(seeds: Tensor, dropout_p: float, queries: int | Tensor, keys: int) -> Tensor:
    """Boolean [*seeds.shape, queries, keys]. `queries` counts them, or lists some."""
    seeds = seeds[..., None, None]
    query = queries if isinstance(queries, Tensor) else torch.arange(queries, device=seeds.device)
    query = query[:, None]
    draw = torch.arange(-(-keys // 32) * 4, device=seeds.device)
    words = torch.stack(philox(seeds, query, draw), dim=-1)  # [..., queries, draws, 4]
    key = torch.arange(keys, device=seeds.device)
    bits = words[..., key // 32 * 4 + key % 8 // 2, key % 32 // 8] >> key % 2 * 16 & _LOW_16
    return bits >= (int(dropout_p * 2**32) + (seeds & _LOW_16)) >> 16


def philox(seed: Tensor, first: Tensor, second: Tensor) -> list[Tensor]:
    """Philox4x32-7 of the counter (first, second, 0, 0). Each int64 holds one 32-bit word."""
    zero = torch.zeros_like(seed)
    words = [first, second, zero, zero]
    for step in range(7):
        # Products wrap around, which leaves their 64 bits as they would be unsigned.
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        low_key, high_key = (seed & _LOW_32) + step * 0x9E3779B9, (seed >> 32) + step * 0xBB67AE85
        mixed = (b >> 32 ^ words[1] ^ low_key, b, a >> 32 ^ words[3] ^ high_key, a)
        words = [word & _LOW_32 for word in mixed]
    return words
