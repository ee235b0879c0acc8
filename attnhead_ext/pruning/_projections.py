"""Finding which features of which linear layers belong to each head, by following gradients.

In one run, the graph is cut after every linear layer and every attention call. So a head's Q, K and
V reach back only to the projections that made them, and only its own projection reaches its output.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext.capture import (
    INPUT_SITES,
    Arguments,
    Attachment,
    AttentionCall,
    Edit,
    in_this_thread,
    records,
)
from attnhead_ext.probing import differentiating, hidden_runs
from attnhead_ext.pruning._narrowing import is_projection


class Use(NamedTuple):
    """Of one projection, by one call of a layer."""

    layer: int
    site: str  # "q", "k", "v" or "out"
    projection: nn.Module
    features: Tensor  # bool [heads, features]

    @property
    def side(self) -> str:
        return records.INPUTS if self.site == "out" else records.OUTPUTS


def find_projections(attached: Attachment, example: Arguments) -> list[Use]:
    finder = _Finder()
    note_input, cut_output = in_this_thread(finder.note_input), in_this_thread(finder.cut_output)
    with ExitStack() as stack:
        for module in filter(is_projection, attached.model.modules()):
            stack.enter_context(module.register_forward_pre_hook(note_input, prepend=True))
            stack.enter_context(module.register_forward_hook(cut_output))
        with differentiating(attached.model), hidden_runs(attached, finder.note_call):
            example.with_tensors(Tensor.clone).given_to(attached.model)
    return finder.uses


class _Finder:
    def __init__(self) -> None:
        self.uses: list[Use] = []
        self._projected: dict[Tensor, nn.Module] = {}  # by the leaf that stands for its output
        self._attended: dict[Tensor, int] = {}  # the same for layers

    def cut_output(self, projection: nn.Module, _: object, out: Any) -> Any:
        if not isinstance(out, Tensor):
            return out
        self._projected[leaf := out.detach().requires_grad_()] = projection
        return leaf.clone()  # which the model may change in place

    def note_call(self, call: AttentionCall) -> Edit:
        for site in INPUT_SITES:
            values = call.activations.read(site)
            for leaf in _reached(values, [*self._projected]):
                features = _features_by_head(values, leaf)
                self.uses.append(Use(call.layer, site, self._projected[leaf], features))
        self._attended[leaf := call.activations.out.detach().requires_grad_()] = call.layer
        return lambda activations: activations._replace(out=leaf.clone())

    def note_input(self, projection: nn.Module, given: tuple[Any, ...]) -> None:
        for leaf in _reached(given[0], [*self._attended]) if given else ():
            # The derivative of a gradient by its seed runs forwards, from a head to the features.
            seed = torch.zeros_like(given[0], requires_grad=True)
            (by_head,) = torch.autograd.grad(given[0], leaf, seed, create_graph=True)
            features = _features_by_head(by_head, seed)
            self.uses.append(Use(self._attended[leaf], "out", projection, features))


def _reached(values: Tensor, leaves: Sequence[Tensor]) -> Iterator[Tensor]:
    if values.requires_grad and leaves:
        seed = torch.ones_like(values)
        found = torch.autograd.grad(values, leaves, seed, retain_graph=True, allow_unused=True)
        yield from (leaf for leaf, own in zip(leaves, found, strict=True) if own is not None)


def _features_by_head(values: Tensor, leaf: Tensor) -> Tensor:
    """Which of the leaf's last dimension each head of [batch, tokens, heads, dim] depends on."""
    rows = []
    for own in values.unbind(2):
        (gradient,) = torch.autograd.grad(own, leaf, torch.randn_like(own), retain_graph=True)
        rows.append(gradient.reshape(-1, leaf.shape[-1]).ne(0).any(0))
    return torch.stack(rows).cpu()
