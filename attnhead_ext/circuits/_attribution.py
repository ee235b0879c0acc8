"""What each head adds directly to a logit, with gates and the norms' scales held fixed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from attnhead_ext.capture import Attachment, AttentionCall, Inputs, in_this_thread
from attnhead_ext.circuits._comparison import measuring
from attnhead_ext.circuits._proof import refuse, shares_of_heads
from attnhead_ext.circuits._stream import Role, StreamTracer, is_product, nodes_before, role_of
from attnhead_ext.probing import HeadTable, differentiating, grid_of, head_table
from attnhead_ext.spec import checked_integers

Tokens = Tensor | Sequence[int] | int
_TASK = "logit_attribution"
_NOT_LINEAR = " Approximate: what follows the end of the residual stream is taken to first order."
_ELSEWHERE = " Heads that write to an earlier stream, such as an encoder's, add nothing directly."


def logit_attribution(
    attached: Attachment, inputs: Inputs, tokens: Tokens, against: Tokens | None
) -> HeadTable:
    tracer = StreamTracer(attached, holds_scales=True)
    with measuring(attached), differentiating(attached.model):
        logits = _LastLogits(attached).of(inputs, tracer)
        chosen = _logits_of("tokens", tokens, logits)
        chosen = chosen if against is None else chosen - _logits_of("against", against, logits)
        # All that lies between the stream and the logits.
        tail = nodes_before(logits, lambda node: role_of(node) is Role.INDIRECT)
        _skip_soft_capping(logits)
        ends = [*dict.fromkeys(x for node, x in tracer.reads if node in tail)]
        shares = shares_of_heads(tracer, chosen.mean(), ends or [logits], _TASK)
    found: dict[int, Tensor] = {}
    for (layer, out), share in zip(tracer.heads, shares, strict=True):  # depths share their heads
        found[layer] = found.get(layer, 0) + (
            out.new_zeros(out.shape[2]) if share is None else share
        )
    has_path = [x is not None for x in shares]
    if has_path and not has_path[-1]:  # then we took a part of its way for a new stream
        refuse(tracer, attached.numbered_sites[tracer.heads[-1][0]].path, _TASK)

    what = "logit" if against is None else "logit difference"
    note = f"The mean of what a head adds directly to the {what}."
    bends = sum(is_product(x) or "Softmax" in x.name() for x in tail) > 1
    note += _NOT_LINEAR * bends + _ELSEWHERE * (not all(has_path))
    return head_table(grid_of(attached.layers, found), "logit attribution", note)


def _skip_soft_capping(logits: Tensor) -> None:
    """A cap is `c * tanh(x / c)` after the last weights. Without its tanh, c cancels."""
    for node in nodes_before(logits, lambda x: role_of(x) is Role.INDIRECT and not is_product(x)):
        if node.name().startswith("Tanh") and role_of(node) is Role.INDIRECT:
            node.register_hook(lambda _, given: given)


class _LastLogits:
    def __init__(self, attached: Attachment) -> None:
        self._attached, self._is_shortened = attached, False
        self._latest: AttentionCall | None = None

    def of(self, inputs: Inputs, tracer: StreamTracer) -> Tensor:
        """[batch, classes], at each example's last real token."""
        attached, arguments = self._attached, self._attached.interface.repeatable(inputs)
        arguments.named.pop("logits_to_keep", None)
        if not attached.interface.is_encoder_decoder or "decoder_input_ids" in arguments.named:
            arguments.named.pop("labels", None)
        with self._shortening("labels" not in arguments.named), tracer.tracing(self._note):
            logits = attached.interface.logits(arguments.given_to(attached.model))
        if not isinstance(logits, Tensor) or logits.ndim not in (2, 3):
            raise ValueError(f"a {type(attached.model).__name__} gives no logits")
        if logits.ndim == 2 or self._is_shortened:
            return logits.flatten(0, -2)
        tokens_first = attached.token_use is not None and attached.token_use.dim == 0
        return self._at_last_tokens(logits.transpose(0, 1) if tokens_first else logits)[:, 0]

    def _shortening(self, may_shorten: bool) -> AbstractContextManager[Any]:
        """The logits of all tokens would take most of the memory."""
        head = getattr(self._attached.model, "get_output_embeddings", lambda: None)()
        if not may_shorten or not isinstance(head, torch.nn.Linear):
            return nullcontext()

        def shortened(_: object, given: tuple[Tensor, ...]) -> Tensor:
            self._is_shortened = True
            return self._at_last_tokens(given[0])

        return head.register_forward_pre_hook(in_this_thread(shortened), prepend=True)

    def _note(self, call: AttentionCall) -> None:
        self._latest = call

    def _at_last_tokens(self, x: Tensor) -> Tensor:
        """[batch, 1, ...]. The model may have kept only the last tokens itself."""
        if self._latest is None:
            raise ValueError("no head ran on these inputs")
        if self._latest.layout.is_packed:
            raise NotImplementedError("logit_attribution takes no packed examples: pad them")
        real = self._latest.layout.queries().certain().real
        last = real.cumsum(1).argmax(1).to(x.device) + x.shape[1] - real.shape[1]
        if len(x) != len(real) or x.shape[1] not in (1, real.shape[1]) or (last < 0).any():
            raise ValueError(
                f"the logits are for {list(x.shape[:2])} tokens, and do not have the last real one "
                f"of each of the {len(real)} sequences of {real.shape[1]}"
            )
        return x[torch.arange(len(x), device=x.device), last][:, None]


def _logits_of(name: str, tokens: Tokens, logits: Tensor) -> Tensor:
    if isinstance(tokens, str) or (
        isinstance(tokens, Sequence) and any(isinstance(x, str) for x in tokens)
    ):
        raise TypeError(f"{name} has text, and must have the tokens' ids")
    ids = checked_integers(name, torch.as_tensor(tokens, device=logits.device), logits).long()
    batch, count = logits.shape
    if ids.shape not in ((), (batch,)):
        raise ValueError(
            f"{name} has shape {list(ids.shape)}, and must have {batch} ids, one for each example"
        )
    if not ((ids >= 0) & (ids < count)).all():
        raise ValueError(f"{name} has an id outside the model's {count} logits")
    return logits.gather(1, ids.expand(batch)[:, None].clone())[:, 0]
