"""Finding which features of which linear layers belong to each head, by following gradients.

In one run, the graph is cut after every linear layer and every attention call. So a head's Q, K and
V reach back only to the projections that made them, and only its own projection reaches its output.
"""

from collections.abc import Container, Iterator, Sequence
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
from attnhead_ext.probing._gates import differentiating
from attnhead_ext.probing._session import hidden_runs


def is_transposed(projection: nn.Module) -> bool:
    """GPT-2's projections keep their weight as [inputs, outputs]."""
    return type(projection).__name__ == "Conv1D"


def is_projection(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def half_the_digits(results: Sequence[Tensor]) -> float:
    """A relative tolerance for what a whole model gives. Models use float32 inside float64."""
    dtypes = {torch.float32, *(x.dtype for x in results)}
    if any(x.is_cuda for x in results) and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # which has as many digits
    return float(max(torch.finfo(x).eps for x in dtypes) ** 0.5)


def example_for(attached: Attachment) -> Arguments:
    """`attach`'s, or else a random one for a transformers model."""
    model, device = attached.model, attached.interface.device
    example = attached.example or attached.interface.made_up_example()
    if example is None or not example.tensors():
        raise NotImplementedError(
            f"this {attached.family} model must be run to find its heads' weights. Give an input "
            "for it: attach(model, example)"
        )
    dtypes = {x.dtype for x in model.parameters() if x.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else None  # it may have been cast since
    return example.with_tensors(lambda x: x.to(device, dtype if x.is_floating_point() else None))


class Use(NamedTuple):
    """Of one projection, by one call of a layer."""

    layer: int
    site: str  # "q", "k", "v" or "out"
    projection: nn.Module
    features: Tensor  # bool [heads, features]
    at_kernel: Tensor  # the site's values, [batch, tokens, heads, dim]
    at_projection: Tensor  # its output, or for "out" its input
    fed_by: nn.Module | None = None  # another projection, if this one reads nothing else

    @property
    def side(self) -> str:
        return records.INPUTS if self.site == "out" else records.OUTPUTS


def find_projections(
    attached: Attachment, example: Arguments, layers: Container[int] | None = None
) -> list[Use]:
    """Those of these layers, or of all."""
    finder = _Finder(range(len(attached.layers)) if layers is None else layers)
    note_input, cut_output = in_this_thread(finder.note_input), in_this_thread(finder.cut_output)
    with ExitStack() as stack:
        for module in filter(is_projection, attached.model.modules()):
            stack.enter_context(module.register_forward_pre_hook(note_input, prepend=True))
            stack.enter_context(module.register_forward_hook(cut_output))
        with (
            differentiating(attached.model),
            hidden_runs(attached, finder.note_call, unedited=True),
        ):
            example.with_tensors(Tensor.clone).given_to(attached.model)
    return finder.uses


class _Finder:
    def __init__(self, layers: Container[int]) -> None:
        self._layers = layers
        self.uses: list[Use] = []
        self._projected: dict[Tensor, nn.Module] = {}  # by the leaf that stands for its output
        self._attended: dict[Tensor, int] = {}  # the same for layers
        self._inputs: dict[nn.Module, Tensor] = {}  # of the projections

    def cut_output(self, projection: nn.Module, _: object, out: Any) -> Any:
        if not isinstance(out, Tensor):
            return out
        self._projected[leaf := out.detach().requires_grad_()] = projection
        return leaf.clone()  # which the model may change in place

    def note_call(self, call: AttentionCall) -> Edit:
        for site in INPUT_SITES if call.layer in self._layers else ():
            values = call.activations.read(site)
            for leaf in _reached(values, [*self._projected]):
                features = _features_by_head(values, leaf)
                projection = self._projected[leaf]
                own = values.detach(), leaf.detach(), self._feeder_of(projection)
                self.uses.append(Use(call.layer, site, projection, features, *own))
        leaf = call.activations.out.detach().requires_grad_()
        if call.layer in self._layers:
            self._attended[leaf] = call.layer
        return lambda activations: activations._replace(out=leaf.clone())

    def note_input(self, projection: nn.Module, given: tuple[Any, ...]) -> None:
        if not given:
            return
        self._inputs[projection] = given[0]
        for leaf in _reached(given[0], [*self._attended]):
            # The derivative of a gradient by its seed runs forwards, from a head to the features.
            seed = torch.zeros_like(given[0], requires_grad=True)
            (by_head,) = torch.autograd.grad(given[0], leaf, seed, create_graph=True)
            features = _features_by_head(by_head, seed)
            own = leaf.detach(), given[0].detach()
            self.uses.append(Use(self._attended[leaf], "out", projection, features, *own))

    def _feeder_of(self, projection: nn.Module) -> nn.Module | None:
        given = self._inputs.get(projection)
        leaves = [] if given is None else [*_reached(given, [*self._projected])]
        return self._projected[leaves[0]] if len(leaves) == 1 else None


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
