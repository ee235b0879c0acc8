"""Attention over sequences of different lengths, laid end to end."""

from typing import Any

from torch import Tensor

from attnhead_ext.ops import _arguments, _options
from attnhead_ext.ops._attention_function import attend


def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    window: _options.Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each sequence. Returns [tokens, heads, value dim].

    Args:
        q: [tokens, heads, dim].
        k: [kv tokens, kv heads, dim].
        v: [kv tokens, kv heads, value dim].
        q_offsets: integers, [sequences + 1]. Sequence s has the queries from q_offsets[s] up to
            q_offsets[s + 1]. Tokens in no sequence get zeros.
        kv_offsets: the same for keys and values.
        return_lse: also returns the lse, [tokens, heads].
    """
    named = (("q", q), ("k", k), ("v", v))
    for name, tensor in named:
        _arguments.require_tensor(name, tensor)
        if tensor.dim() != 3:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, and must be [tokens, heads, dim]"
            )
    q, k, v = (tensor.transpose(0, 1) for tensor in _arguments.prepare_inputs(*named))
    _arguments.require_attention_shapes(("q", "k", "v"), q, k, v)
    _arguments.require_flag("return_lse", return_lse)
    both = spans(q_offsets, kv_offsets, q)
    options = (causal, scale, dropout_p, window, keep_first, softcap, alibi_slopes, sinks)
    problem = _options.problem(q, k, v, None, *options, spans=both, tokens_first=True)
    out, lse = attend(problem, return_lse)
    return out.transpose(0, 1) if lse is None else (out.transpose(0, 1), lse.transpose(0, 1))


def spans(q_offsets: Tensor, kv_offsets: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    both = _spans("q_offsets", q_offsets, q), _spans("kv_offsets", kv_offsets, q)
    _arguments.require_same_size(
        "entries", "kv_offsets", kv_offsets.shape[0], "q_offsets", q_offsets.shape[0]
    )
    return both


def _spans(name: str, offsets: Tensor, q: Tensor) -> Tensor:
    """[sequences, 2]: where each begins and ends."""
    offsets = _options.integers(name, offsets, q)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {list(offsets.shape)}, and must be [sequences + 1]")
    return offsets.unfold(0, 2, 1) if offsets.shape[0] > 1 else offsets.new_zeros((0, 2))
