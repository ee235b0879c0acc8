"""What each head adds directly to a logit, with the norms' scales held fixed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture import (
    Attachment,
    AttentionCall,
    Inputs,
    ModelBlock,
    blocks_of_one_stream,
    in_this_thread,
)
from attnhead_ext.circuits._comparison import measuring
from attnhead_ext.circuits._norms import centred, gain, scale_of, widened
from attnhead_ext.probing import HeadTable, differentiating, grid_of, head_table, hidden_runs
from attnhead_ext.spec import checked_integers

Tokens = Tensor | Sequence[int] | int
_NOT_LINEAR = " Approximate: what follows this family's last norm is taken to first order."


def logit_attribution(
    attached: Attachment, inputs: Inputs, tokens: Tokens, against: Tokens | None
) -> HeadTable:
    blocks = blocks_of_one_stream(attached, "logit_attribution")
    path = blocks[0].family.last_norm
    last_norm = None if path is None else attached.model.base_model.get_submodule(path)
    run, found = _AttributedRun(attached, blocks, last_norm), {}
    with measuring(attached):
        # [batch, tokens, d_model]
        direction = run.back_through(last_norm, run.direction(inputs, tokens, against))
        for layer, block in reversed(list(enumerate(blocks))):
            for norm in reversed(block.stream_norms):
                direction = run.back_through(norm, direction)
            if (out := run.outs.get(layer)) is not None:
                own = run.back_through(block.out_norm, direction)
                read = torch.einsum("btd,hed->bthe", own, block.out_weights().to(own))
                found[layer] = (read * out.to(own)).sum((0, 1, 3))
    what = "logit" if against is None else "logit difference"
    note = f"The mean of what a head adds directly to the {what}."
    note += _NOT_LINEAR * (last_norm is None)
    return head_table(grid_of(attached.layers, found), "logit attribution", note)


class _AttributedRun:
    def __init__(
        self, attached: Attachment, blocks: list[ModelBlock], last_norm: nn.Module | None
    ) -> None:
        norms = [x for block in blocks for x in (block.out_norm, *block.stream_norms)]
        self._norms = [x for x in (*norms, last_norm) if x is not None]  # in the order they run
        self._attached, self._scales = attached, dict[nn.Module, Tensor]()
        self.outs: dict[int, Tensor] = {}
        self._logits: Tensor | None = None  # [batch, vocabulary], before any soft-capping

    def direction(self, inputs: Inputs, tokens: Tokens, against: Tokens | None) -> Tensor:
        """The gradient of the mean logit at the last norm's output."""
        model, arguments = self._attached.model, self._attached.interface.repeatable(inputs)
        for name in ("labels", "logits_to_keep"):
            arguments.named.pop(name, None)
        with differentiating(model), self._hooked(), hidden_runs(self._attached, self._note_out):
            outputs = arguments.given_to(model)
            logits = getattr(outputs, "logits", None) if self._logits is None else self._logits
            if logits is None:
                raise ValueError(f"a {type(model).__name__} gives no logits")
            logits = self._at_last_tokens(logits)[:, 0] if logits.ndim == 3 else logits
            chosen = _logits_of("tokens", tokens, logits)
            chosen = chosen if against is None else chosen - _logits_of("against", against, logits)
            return widened(torch.autograd.grad(chosen.mean(), self._last_hidden)[0])

    def back_through(self, norm: nn.Module | None, direction: Tensor) -> Tensor:
        if norm is None:
            return direction
        scale = self._scales[norm]
        return centred(norm, direction.to(scale) * gain(norm).to(scale), -1) * scale

    def _hooked(self) -> ExitStack:
        model, stack = self._attached.model, ExitStack()

        def add(register: Callable[..., Any], hook: Callable[..., Any]) -> None:
            stack.enter_context(register(in_this_thread(hook)))

        for norm in self._norms:
            add(norm.register_forward_pre_hook, self._note_scale)
        add(self._norms[-1].register_forward_hook, self._cut_graph)
        if (head := model.get_output_embeddings()) is not None:
            add(head.register_forward_pre_hook, lambda _, x: self._at_last_tokens(x[0]))
            add(head.register_forward_hook, self._note_logits)
        return stack

    def _note_out(self, call: AttentionCall) -> None:
        if call.layout.is_packed:
            raise NotImplementedError("logit_attribution takes no packed examples: pad them")
        self.outs[call.layer], self._real = (
            call.activations.out,
            call.layout.queries().certain().real,
        )

    def _note_scale(self, norm: nn.Module, given: tuple[Any, ...]) -> None:
        self._scales[norm] = scale_of(norm, given[0].detach())

    def _cut_graph(self, _: nn.Module, __: object, hidden: Tensor) -> Tensor:
        self._last_hidden = hidden.detach().requires_grad_()
        return self._last_hidden

    def _note_logits(self, _: nn.Module, __: object, logits: Tensor) -> None:
        self._logits = logits[:, 0]

    def _at_last_tokens(self, x: Tensor) -> Tensor:
        """[batch, 1, ...]: at each example's last real token."""
        last = self._real.cumsum(1).argmax(1).to(x.device)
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
