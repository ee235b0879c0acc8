"""flash-attn's helpers that go between a padded batch and packed sequences."""

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """These rows of `input`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """These rows of `input`, and all of it. Gradients flow through both."""
    return input[indices], input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, of which those at `indices` are `values` and the others zero."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """From [tokens, ...] to [batch, seqlen, ...], with the `indices` that `unpad_input` gave."""
    flat = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return flat.view(batch, seqlen, *flat.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """From [batch, seqlen, ...] to [tokens, ...].

    Args:
        attention_mask: [batch, seqlen], with 1 or True at each real token.
        unused_mask: the same for tokens that are to be kept, though they are not real.

    Returns:
        The tokens, their places in the flattened batch, the offsets of the sequences, the longest
        one's length, and how many real tokens each has.
    """
    is_real = attention_mask.bool()
    is_kept = is_real if unused_mask is None else is_real | unused_mask.bool()
    return *_packed(hidden_states, is_kept, is_kept.sum(1)), is_real.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where a row has several sequences end to end.

    Args:
        attention_mask_in_length: [batch, seqlen], with the lengths of each row's sequences, and
            zeros in its other places.
    """
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def _packed(padded: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if is_kept.shape != padded.shape[:2]:
        raise ValueError(
            f"the mask has shape {list(is_kept.shape)}, and must have the [batch, seqlen] of "
            f"hidden_states, {list(padded.shape[:2])}"
        )
    places, lengths = is_kept.flatten().nonzero()[:, 0], pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), places), places, offsets, int(lengths.max())
