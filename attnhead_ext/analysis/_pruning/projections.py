"""Finding which features of which linear layers belong to each head, by following gradients.

In one run, the graph is cut after every linear layer and every attention call. So a head's Q, K and
V reach back only to the projections that made them, and only its own projection reaches its output.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnhead_ext.analysis._gates import differentiating
from attnhead_ext.analysis._inputs import Arguments
from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._pruning.narrowing import is_projection
from attnhead_ext.analysis._pruning.records import INPUTS, OUTPUTS
from attnhead_ext.analysis._runs import Visit
from attnhead_ext.hooks import Edit, sites


class Use(NamedTuple):
    """Of one projection, by one call of a layer."""

    layer: int
    site: str  # "q", "k", "v" or "out"
    projection: nn.Module
    features: Tensor  # bool [heads, features]

    @property
    def side(self) -> str:
        return INPUTS if self.site == "out" else OUTPUTS


def find_projections(attached: Attached, example: Arguments) -> list[Use]:
    finder = _Finder()
    with ExitStack() as stack:
        for module in filter(is_projection, attached.model.modules()):
            stack.enter_context(module.register_forward_pre_hook(finder.note_input, prepend=True))
            stack.enter_context(module.register_forward_hook(finder.cut_output))
        with differentiating(attached.model), attached.hidden_runs(finder.note_call):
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

    def note_call(self, visit: Visit, out: Tensor) -> Edit:
        for site in sites.INPUT_SITES:
            values = sites.read(visit.call, out, site)
            for leaf in _reached(values, [*self._projected]):
                features = _features_by_head(values, leaf)
                self.uses.append(Use(visit.number, site, self._projected[leaf], features))
        self._attended[leaf := out.detach().requires_grad_()] = visit.number
        return lambda call, _: (call, leaf.clone())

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
