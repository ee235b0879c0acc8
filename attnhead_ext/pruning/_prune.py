"""`Heads.prune`"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from attnhead_ext.capture import Attachment, Names, by_layer, in_this_thread, is_users, records
from attnhead_ext.probing import (
    Intervention,
    Session,
    Use,
    example_for,
    find_projections,
    is_projection,
)
from attnhead_ext.pruning import _checking as checking
from attnhead_ext.pruning._narrowing import features_of
from attnhead_ext.pruning._plan import PrunePlan, Pruner, require_in_one_place

Places = Mapping[int, list[int]]  # by layer, of the heads that go, among those that it has
Losses = dict[tuple[nn.Module, str], Tensor]  # by projection and side, whether each feature goes


def prune(attached: Attachment, names: Names) -> None:
    attached.require_idle("prune")
    attached.require_same_layers()
    require_in_one_place(attached.model)
    chosen, sites = by_layer(attached.layers, names), attached.numbered_sites
    pruner = Pruner(attached.model, sites)
    unknown = [index for index in chosen if pruner.needs_projections(sites[index])]
    if not unknown:
        with pruner.applying(_plan(attached, chosen, {})):
            return

    model, example = attached.model, example_for(attached)
    with checking.same_random_numbers(model):
        uses = find_projections(attached, example)
    for index in unknown:
        _require_own_features(attached, index, uses)
    losses = _features_to_remove([x for x in uses if x.layer in unknown], uses, chosen)
    _require_plain(model, {projection for projection, _ in losses})
    pruner.check(plan := _plan(attached, chosen, losses))
    # Q, K and V will change, and a projection that is cut may be replaced. All else must not.
    changing = {
        x.projection
        for x in uses
        if x.side == records.OUTPUTS or x.layer in chosen.keys() - unknown
    }
    # torch's module never calls its output projection. Ours, which it turns into, does.
    changing |= {x.out_proj for x in model.modules() if isinstance(x, nn.MultiheadAttention)}
    watched = [x for x in model.modules() if is_projection(x) and x not in changing]
    run = partial(checking.results_of, model, example, watched)
    zeroing = Intervention(chosen, "out", lambda call, _: call.activations.out.new_zeros(()))
    with Session(attached, zeroing, hears=lambda caller: not is_users(caller)):
        expected = run()
        # With zeros for the lost features, every sum rounds as before, even in 16 bits.
        with _with_zeros_for(losses):
            is_unread = checking.agree(run(), expected, rounds_alike=True)
        if not is_unread and checking.agree(run(), expected, rounds_alike=True):
            _refuse(attached, "something else reads what its projections make for these heads")
    with pruner.applying(plan):
        if not checking.agree(run(expected), expected):
            _refuse(attached, "its code may read a projection's weights, or no two runs are alike")


def _refuse(attached: Attachment, cause: str) -> NoReturn:
    raise NotImplementedError(
        f"pruning this {attached.family} model would not equal zero ablation: {cause}"
    )


@contextmanager
def _with_zeros_for(losses: Losses) -> Iterator[None]:
    def zeroed(projection: nn.Module, _: object, out: Tensor) -> Tensor:
        return out.masked_fill(losses[projection, records.OUTPUTS].to(out.device), 0)

    with ExitStack() as stack:
        for projection in (x for x, side in losses if side == records.OUTPUTS):
            stack.enter_context(projection.register_forward_hook(in_this_thread(zeroed)))
        yield


def _plan(attached: Attachment, chosen: Places, losses: Losses) -> PrunePlan:
    heads = {
        index: tuple(x for at, x in enumerate(attached.layers[index].heads) if at not in places)
        for index, places in chosen.items()
    }
    paths, features = {x: path for path, x in attached.model.named_modules()}, {}
    for (projection, side), lost in losses.items():
        is_lost = lost.tolist()
        left = [x for x in features_of(projection, side) if not is_lost[x]]
        features[paths[projection], side] = left
    return PrunePlan(heads, features)


def _require_own_features(attached: Attachment, index: int, uses: list[Use]) -> None:
    path = attached.numbered_sites[index].path
    where = f"layer {index} of this {attached.family} model, {path!r},"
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
