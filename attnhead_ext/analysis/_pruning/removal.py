"""Taking heads out of a model's layers, each in the way that suits it, or leaving all as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import nn

from attnhead_ext import hf
from attnhead_ext.analysis._finding import Site
from attnhead_ext.analysis._pruning.cutting import cut
from attnhead_ext.analysis._pruning.records import name_of_heads, record, records_of
from attnhead_ext.nn import as_ours, mark_as_in_use


class Remover:
    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self._model, self._sites = model, sites
        # By attention module, its transformers model and its path in that.
        self._to_cut = {
            module: (owner, path)
            for owner in filter(hf.can_be_cut, hf.Models(model).outermost)
            for path, module in owner.named_modules()
        }

    def needs_projections(self, site: Site) -> bool:
        """Whether they must be found and narrowed. Otherwise `keep_only` does everything."""
        if isinstance(site.module, nn.MultiheadAttention):
            return False
        is_known = isinstance(site.layer, hf.Layer) and site.module in self._to_cut
        return site.layer.is_full_width or not is_known

    def block(self, site: Site) -> hf.Block:
        assert isinstance(site.layer, hf.Layer)
        return hf.Block(*self._to_cut[site.module], site.layer, "prune")

    def keep_only(self, site: Site, heads: tuple[int, ...], is_narrowed: bool) -> None:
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
            hf.size_static_caches_lazily(self._to_cut[module][0])
        layer.heads = heads
        if isinstance(layer, hf.Layer):
            setattr(module, hf.ATTRIBUTE, layer)
        record(module, self.name_of_record(site), heads, layer.built)

    def name_of_record(self, site: Site) -> str:
        return name_of_heads([x for x in self._sites if x.module is site.module].index(site))

    def add_missing_records(self) -> None:
        """A pickle from the first release has none."""
        for site in self._sites:
            _, module, layer = site
            if isinstance(layer, hf.Layer) and layer.is_pruned and not records_of(module):
                record(module, name_of_heads(0), layer.heads, layer.built)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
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
