"""What a pruning is to keep, and making a model so: checked first, and undone if it fails."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

from torch import nn

from attnhead_ext.capture import (
    ATTRIBUTE,
    BackendLayer,
    Site,
    TransformersModels,
    is_data_parallel,
    is_sharded,
    records,
)
from attnhead_ext.compat import transformers_internals
from attnhead_ext.nn import as_ours, mark_as_in_use, plain_parameter, require_prunable
from attnhead_ext.pruning._cutting import cut, slices_of
from attnhead_ext.pruning._families import ModelBlock, can_be_cut
from attnhead_ext.pruning._narrowing import dims_of, narrow


class PrunePlan(NamedTuple):
    """The records in a pruned model's state_dict are its stored form."""

    heads: Mapping[int, tuple[int, ...]]  # by layer: the numbers of those that stay
    features: Mapping[tuple[str, str], Sequence[int]]  # the same by a projection's path and side


def require_in_one_place(model: nn.Module) -> None:
    """Whatever has spread the weights keeps its own account of them, which pruning would break."""
    if transformers_internals.is_offloaded(model):
        cause = "some of its weights are offloaded"
    elif is_sharded(model):
        cause = "its weights are sharded"
    elif is_data_parallel(model):
        cause = "DistributedDataParallel has wrapped it"
    else:
        return
    raise NotImplementedError(f"this model cannot be pruned, since {cause}. Prune it before that")


class Pruner:
    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self._model, self._sites = model, sites
        # By attention module, its transformers model and its path in that.
        self._to_cut = {
            module: (owner, path)
            for owner in filter(can_be_cut, TransformersModels(model).outermost)
            for path, module in owner.named_modules()
        }

    def needs_projections(self, site: Site) -> bool:
        """Whether a plan must narrow those. Otherwise we know how to cut the heads out."""
        if isinstance(site.module, nn.MultiheadAttention):
            return False
        is_known = isinstance(site.layer, BackendLayer) and site.module in self._to_cut
        return site.layer.is_full_width or not is_known

    def block(self, site: Site) -> ModelBlock:
        assert isinstance(site.layer, BackendLayer)
        return ModelBlock(*self._to_cut[site.module], site.layer)

    def name_of_record(self, site: Site) -> str:
        own = [x for x in self._sites if x.module is site.module]
        return records.name_of_heads(own.index(site))

    def check(self, plan: PrunePlan) -> None:
        """Refuses whatever can be known not to work without running the model."""
        if plan.heads:
            require_in_one_place(self._model)
        for path, side in plan.features:
            for name in dims_of(projection := self._model.get_submodule(path), side):
                plain_parameter(projection, name)
        for site in (self._sites[index] for index in plan.heads):
            if site.layer.hooks:
                raise RuntimeError(
                    "cannot prune, or load a pruned state, inside record() or ablate()"
                )
            if isinstance(site.module, nn.MultiheadAttention):
                require_prunable(site.module)
            elif not self._is_narrowed(site, plan):
                for module, name, *_ in slices_of(self.block(site)):
                    plain_parameter(module, name)

    @contextmanager
    def applying(self, plan: PrunePlan) -> Iterator[None]:
        """The block can try the pruned model. If it raises, the model is as it was."""
        self.check(plan)
        with self._undone_on_error():
            for (path, side), features in plan.features.items():
                narrow(self._model.get_submodule(path), side, features)
            for index, heads in plan.heads.items():
                site = self._sites[index]
                self._keep_only(site, heads, self._is_narrowed(site, plan))
            yield

    def _is_narrowed(self, site: Site, plan: PrunePlan) -> bool:
        """A family that a release narrowed stays so, even once we know how to cut it."""
        prefix = site.path and f"{site.path}."
        return self.needs_projections(site) or any(x.startswith(prefix) for x, _ in plan.features)

    def _keep_only(self, site: Site, heads: tuple[int, ...], is_narrowed: bool) -> None:
        _, module, layer = site
        if isinstance(module, nn.MultiheadAttention):
            ours = as_ours(module)
            ours.prune(set(ours.heads) - set(heads))
            layer.heads = heads
            return
        if is_narrowed:
            layer.is_full_width = True
        else:
            cut(self.block(site), heads)
            transformers_internals.size_static_caches_lazily(self._to_cut[module][0])
        layer.heads = heads
        if isinstance(site.layer, BackendLayer):
            setattr(module, ATTRIBUTE, layer)
        records.record(module, self.name_of_record(site), heads, layer.built)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Pruning replaces parameters and changes none, so shallow copies can bring all back."""
        owners: list[Any] = [*self._model.modules(), *(site.layer for site in self._sites)]
        before = [(x, type(x), vars(x).copy()) for x in owners]
        tables = [(x, copy(x)) for *_, own in before for x in own.values() if isinstance(x, dict)]
        try:
            yield
        except BaseException:
            for owner, kind, own in before:
                if type(owner) is not kind:
                    owner.__class__ = kind
                _refill(vars(owner), own)
            for table, own in tables:
                if [*map(id, table.values())] != [*map(id, own.values())]:
                    _refill(table, own)
            mark_as_in_use(self._model.parameters())
            raise


def _refill(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)
