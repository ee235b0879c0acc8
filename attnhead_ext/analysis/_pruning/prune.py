"""`Heads.prune`"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from attnhead_ext.analysis._ablate import Ablation
from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._names import Names
from attnhead_ext.analysis._pruning import checking
from attnhead_ext.analysis._pruning.narrowing import features_of, is_projection, narrow
from attnhead_ext.analysis._pruning.projections import Use, find_projections
from attnhead_ext.analysis._pruning.records import OUTPUTS
from attnhead_ext.analysis._pruning.removal import Remover

Places = Mapping[int, list[int]]  # by layer, of the heads that go, among those that it has
Losses = dict[tuple[nn.Module, str], Tensor]  # by projection and side, whether each feature goes


def prune(attached: Attached, names: Names) -> None:
    attached.require_idle("prune")
    attached.require_same_layers()
    chosen, remover = attached.by_layer(names), Remover(attached.model, attached.sites)
    unknown = [index for index in chosen if remover.needs_projections(attached.sites[index])]
    if not unknown:
        with remover.undone_on_error():
            return _remove(attached, remover, chosen)

    model, example = attached.model, checking.example_for(attached)
    with checking.same_random_numbers(model):
        uses = find_projections(attached, example)
    for index in unknown:
        _require_own_features(attached, index, uses)
    losses = _features_to_remove([x for x in uses if x.layer in unknown], uses, chosen)
    _require_plain(model, {projection for projection, _ in losses})
    # Q, K and V will change, and a projection that is cut may be replaced. All else must not.
    changing = {
        x.projection for x in uses if x.side == OUTPUTS or x.layer in chosen.keys() - unknown
    }
    # torch's module never calls its output projection. Ours, which it turns into, does.
    changing |= {x.out_proj for x in model.modules() if isinstance(x, nn.MultiheadAttention)}
    watched = [x for x in model.modules() if is_projection(x) and x not in changing]
    run = partial(checking.results_of, model, example, watched)
    named = [f"{at}.{attached.layers[at].heads[x]}" for at in chosen for x in chosen[at]]
    with Ablation(attached, named, "zero", None, "out", None).applied_to(attached):
        expected = run()
        # With zeros for the lost features, every sum rounds as before, even in 16 bits.
        with _with_zeros_for(losses):
            is_unread = checking.agree(run(), expected, rounds_alike=True)
        if not is_unread and checking.agree(run(), expected, rounds_alike=True):
            _refuse(attached, "something else reads what its projections make for these heads")
    with remover.undone_on_error():
        for (projection, side), lost in losses.items():
            is_lost = lost.tolist()
            narrow(projection, side, [x for x in features_of(projection, side) if not is_lost[x]])
        _remove(attached, remover, chosen)
        if not checking.agree(run(), expected):
            _refuse(attached, "its code may read a projection's weights, or no two runs are alike")


def _refuse(attached: Attached, cause: str) -> NoReturn:
    raise NotImplementedError(
        f"pruning this {attached.family} model would not equal zero ablation: {cause}"
    )


@contextmanager
def _with_zeros_for(losses: Losses) -> Iterator[None]:
    def zeroed(projection: nn.Module, _: object, out: Tensor) -> Tensor:
        return out.masked_fill(losses[projection, OUTPUTS].to(out.device), 0)

    with ExitStack() as stack:
        for projection in (x for x, side in losses if side == OUTPUTS):
            stack.enter_context(projection.register_forward_hook(zeroed))
        yield


def _remove(attached: Attached, remover: Remover, chosen: Places) -> None:
    for index, places in chosen.items():
        site = attached.sites[index]
        heads = tuple(x for at, x in enumerate(site.layer.heads) if at not in places)
        remover.keep_only(site, heads, remover.needs_projections(site))


def _require_own_features(attached: Attached, index: int, uses: list[Use]) -> None:
    where = f"layer {index} of this {attached.family} model, {attached.sites[index].path!r},"
    for site, what in (("q", "its queries come from"), ("out", "its outputs go to")):
        own = [x.features for x in uses if (x.layer, x.site) == (index, site) and x.features.any()]
        if not own:
            raise NotImplementedError(
                f"{where} cannot be pruned: {what} no Linear module whose input is given by "
                "position, or it did not run. attach(model, example) chooses the input to try"
            )
        has_some = torch.stack([(x & (x.sum(0) == 1)).any(1) for x in own]).any(0)
        is_idle = ~torch.stack([x.any(1) for x in own]).any(0)  # as behind a gate of zero
        if not (has_some | is_idle).all():
            raise NotImplementedError(
                f"{where} cannot be pruned: {what} features that its heads share, as where a "
                "norm spans them all"
            )


def _features_to_remove(candidates: list[Use], uses: list[Use], chosen: Places) -> Losses:
    """Those that serve only heads that go, in any layer."""
    losses: Losses = {}
    for use in candidates:
        key = use.projection, use.side
        losses[key] = use.features[chosen[use.layer]].any(0) | losses.get(key, False)
    for use in uses:
        staying = [at for at in range(len(use.features)) if at not in chosen.get(use.layer, ())]
        if (use.projection, use.side) in losses:
            losses[use.projection, use.side] &= ~use.features[staying].any(0)
    return {key: lost for key, lost in losses.items() if lost.any()}


def _require_plain(model: nn.Module, projections: set[nn.Module]) -> None:
    owners = Counter(x for module in model.modules() for x in module.parameters(recurse=False))
    for path, module in model.named_modules():
        if hasattr(module, "base_layer") and not projections.isdisjoint(module.modules()):
            raise NotImplementedError(
                f"{path} has an adapter; merge adapters first, or add them afterwards"
            )
        if module in projections and any(owners[x] > 1 for x in module.parameters(recurse=False)):
            raise NotImplementedError(
                f"{path} shares a parameter with another module, and pruning would untie them"
            )
