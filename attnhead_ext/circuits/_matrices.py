"""Each head's W_Q, W_K, W_V and W_O, and the norms around them, found by running the model."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from attnhead_ext.capture import Attachment, in_this_thread, is_sharded, records
from attnhead_ext.circuits._comparison import measuring
from attnhead_ext.circuits._gains import Gain, GainTracer
from attnhead_ext.circuits._stream import Role, role_of, widened
from attnhead_ext.compat import transformers_internals
from attnhead_ext.probing import (
    Use,
    differentiating,
    example_for,
    find_projections,
    half_the_digits,
    is_projection,
    is_transposed,
)


class Matrices(NamedTuple):
    """Of one site in one layer."""

    weights: Tensor  # [heads, d_model, d_head], or for "out" [heads, d_head, d_model]
    is_all: bool  # nothing but a multiplier lies between the projection and the kernel
    projection: nn.Module


class FoundWeights:
    """Weights are read as they are now, so nothing is kept from one call of a tool to the next."""

    def __init__(self, attached: Attachment, task: str, layers: Collection[int] | None) -> None:
        attached.require_our_back_end()
        self._attached, self._task, model = attached, task, attached.model
        if is_sharded(model) or transformers_internals.is_offloaded(model):
            raise NotImplementedError(f"{task} needs whole weights in memory, on one process")
        self._tracer = GainTracer(attached)
        self._runs: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each one's last input and output
        with measuring(attached), ExitStack() as stack:
            example = example_for(attached)
            self._uses = find_projections(attached, example, layers)
            for module in model.modules():
                if is_projection(module) or isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_hook(in_this_thread(self._note)))
            with self._tracer.tracing(unedited=True):
                example.with_tensors(Tensor.clone).given_to(model)

    def matrices(self, layer: int, site: str) -> Matrices:
        uses = [x for x in self._uses if (x.layer, x.site) == (layer, site) and x.features.any()]
        if len({x.projection for x in uses}) != 1:
            way = "go to" if site == "out" else "come from"
            self._refuse(layer, f"its {site} does not {way} one Linear module. {_hint(uses)}")
        use = uses[0]
        if (use.features.sum(1) != use.at_kernel.shape[3]).any():
            self._refuse(layer, f"its heads' {site} are mixed, as by a norm that spans them all")
        inside = {*self._attached.numbered_sites[layer].module.modules()}
        if site != "out" and use.fed_by in inside:
            self._refuse(layer, f"its {site} goes through two projections, as a latent does")
        features = use.features.nonzero()[:, 1].view(len(use.features), -1)  # [heads, d_head]
        weight = self._weight(use.projection, layer)
        if (kept := records.records_of(use.projection).get(use.side)) is not None:
            places = torch.searchsorted(torch.tensor(kept.indices), features)
        else:
            places = features
        weights = weight[places] if site == "out" else weight[:, places].transpose(0, 1)
        own = use.at_projection[..., features]
        return Matrices(widened(weights), _are_in_proportion(own, use.at_kernel), use.projection)

    def gain_before(self, projection: nn.Module) -> Gain:
        with differentiating(self._attached.model):
            return self._required(self._tracer.gain_before(self._runs[projection][0]), projection)

    def gain_after(self, projection: nn.Module, layer: int) -> Gain:
        """On the way to the residual stream."""
        tracer, out = self._tracer, self._runs[projection][1]
        entries = [x for x in tracer.entries.values() if layer in dict(tracer.heads_in(x))]
        with differentiating(self._attached.model):
            gain = tracer.gain_before(entries[-1], out) if entries else None
        return self._required(gain, projection)

    def senders_to(self, projection: nn.Module) -> set[int]:
        """The layers that write to the stream that it reads."""
        entries = self._tracer.entries_before(self._runs[projection][0])
        return {layer for entry in entries for layer, _ in self._tracer.heads_in(entry)}

    def reads_rescaled_stream(self, projection: nn.Module) -> bool:
        return self._tracer.norms_before(self._runs[projection][0]) > 1

    def vocabulary_ends(self) -> tuple[Any, Any]:
        """The embedding of tokens, and the projection to their logits."""
        last = [None, *self._runs][-1]
        if isinstance(last, nn.Linear) and role_of(self._runs[last][0].grad_fn) is Role.STREAM:
            tables = [x for x in self._runs if isinstance(x, nn.Embedding)]
            if fitting := [x for x in tables if x.weight.shape == last.weight.shape]:
                model: Any = self._attached.model
                stated = getattr(model, "get_input_embeddings", lambda: None)()
                return stated if stated in fitting else fitting[0], last
        raise NotImplementedError(
            f"{self._task} needs tokens' logits that are a linear map of the residual stream, "
            f"which a {type(self._attached.model).__name__} has not"
        )

    def _note(self, module: nn.Module, given: tuple[Any, ...], out: Any) -> Any:
        if not (given and isinstance(out, Tensor)):
            return out
        self._runs.pop(module, None)  # so that they stay in the order of their last runs
        self._runs[module] = given[0], out
        return out.clone()  # which the model may change in place

    def _weight(self, projection: Any, layer: int) -> Tensor:
        """[inputs, outputs]"""
        weight: Tensor = projection.weight
        if type(weight) not in (nn.Parameter, Tensor) or not weight.is_floating_point():
            self._refuse(layer, "its projections are quantized. Undo that first")
        return weight.detach() if is_transposed(projection) else weight.detach().T

    def _required(self, gain: Gain | None, projection: nn.Module) -> Gain:
        if gain is None:
            path = next(at for at, x in self._attached.model.named_modules() if x is projection)
            raise NotImplementedError(
                f"{self._task} cannot fold in what lies between {path} and the residual stream, "
                "which is more than a norm and fixed factors. processed=False leaves it out"
            )
        return gain

    def _refuse(self, layer: int, cause: str) -> NoReturn:
        path = self._attached.numbered_sites[layer].path
        raise NotImplementedError(
            f"{self._task} finds no such matrix in layer {layer}, {path}: {cause}"
        )


def _hint(uses: list[Use]) -> str:
    if uses:
        return "It may be latent, or have adapters that you can merge"
    return "If the layer did not run, attach(model, example) chooses the input to try"


def _are_in_proportion(first: Tensor, second: Tensor) -> bool:
    """Their tokens may be in other orders, so each feature's sum of squares is compared."""
    own, other = (widened(x).flatten(0, -3).square().sum(0) for x in (first, second))
    error = own * other.sum() / own.sum() - other
    return bool(error.abs().max() <= half_the_digits([first, second]) * other.max())
