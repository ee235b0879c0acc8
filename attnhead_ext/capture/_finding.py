"""Finding a model's attention layers, and leaving on each module what serves them."""

from dataclasses import replace
from weakref import WeakSet

import torch
from torch import Tensor, nn

from attnhead_ext.capture._inputs import Arguments
from attnhead_ext.capture._layer import ATTRIBUTE, Layer, Site
from attnhead_ext.capture._layout import Kind
from attnhead_ext.capture._records import name_of_heads, records_of
from attnhead_ext.capture._runs import hidden
from attnhead_ext.capture._state import evaluating, preserved
from attnhead_ext.capture._torch.discovery import Discovery, discover
from attnhead_ext.capture._torch.interceptor import Interceptor, interceptor_of
from attnhead_ext.capture._transformers.layers import BackendLayer
from attnhead_ext.capture._transformers.models import TransformersModels
from attnhead_ext.compat import torch_internals
from attnhead_ext.nn import AttentionHead, MultiheadAttention


def run_example(model: nn.Module, example: Arguments) -> Discovery:
    example = example.with_tensors(lambda x: x.detach().clone())
    given = example.tensors()
    objects = (x for x in torch_internals.leaves(example[:2]) if not isinstance(x, Tensor))
    inside = torch_internals.leaves([getattr(x, "__dict__", None) for x in objects])
    inputs = given + [x for x in inside if isinstance(x, Tensor)]
    with torch.no_grad(), preserved(model), evaluating(model), hidden(unheard=True):
        found = discover(model, lambda: example.given_to(model), inputs)
    if found.tokens is not None and max(found.tokens.inputs) >= len(given):
        found.tokens = None  # we could not put others in their place
    return found


def known_modules(model: nn.Module) -> dict[nn.Module, list[Layer]]:
    """The layers of torch's attention modules and ours, which need no example."""
    kinds: dict[nn.Module, Kind] = {}
    for module in model.modules():
        if isinstance(module, nn.TransformerDecoderLayer):
            kinds |= {module.self_attn: "decoder", module.multihead_attn: "cross"}
    found: dict[nn.Module, list[Layer]] = {}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention | AttentionHead) and not interceptor_of(module):
            count = getattr(module, "num_heads", 1)
            found[module] = [Layer(kinds.get(module), count, (*range(count),))]
    return found


def sites_of(
    model: nn.Module, models: TransformersModels, new: dict[nn.Module, list[Layer]]
) -> list[Site]:
    """In the order of the modules. Layers that are on a module already stay, if they still fit."""
    sites = []
    for path, module in model.named_modules():
        interceptor = interceptor_of(module)
        before = [] if interceptor is None else interceptor.layers
        layers = new.get(module, before)
        if isinstance(module, MultiheadAttention) and len(layers) == 1:  # it may be pruned
            built = module.embed_dim // module.head_dim
            layers = [
                replace(layers[0], built=built, heads=module.heads, hooks=[], views=WeakSet())
            ]
        elif module in new:  # its code may still have the heads that were pruned
            for place, layer in enumerate(layers):
                if (kept := records_of(module).get(name_of_heads(place))) is not None:
                    layer.heads, layer.is_full_width = kept.indices, True
        if [x.heads for x in layers] == [x.heads for x in before]:
            for old, found in zip(before, layers, strict=True):
                old.kind, old.kinds_by_depth = found.kind, found.kinds_by_depth
                old.shares_queries = found.shares_queries
            layers = before
        served = [models.layers[path]] if path in models.layers else []
        sites += [Site(path, module, layer) for layer in served + layers]
    return sites


def install(sites: list[Site]) -> None:
    intercepted: dict[nn.Module, list[Layer]] = {}
    for _, module, layer in sites:
        if isinstance(layer, BackendLayer):
            setattr(module, ATTRIBUTE, layer)
        else:
            intercepted.setdefault(module, []).append(layer)
    for module, layers in intercepted.items():
        (interceptor_of(module) or Interceptor(module, layers)).layers = layers


def uninstall(site: Site) -> None:
    """A pruned layer of transformers stays, since the back end needs it."""
    _, module, layer = site
    if not site.is_installed():
        return
    if not isinstance(layer, BackendLayer):
        interceptor = interceptor_of(module)
        assert interceptor is not None
        interceptor.remove()
    elif not layer.is_pruned:
        delattr(module, ATTRIBUTE)


def modules_around(model: nn.Module, sites: list[Site]) -> list[nn.Module]:
    """Those that a run may start at: the model, and all between it and a layer."""
    paths = {
        ".".join(x.path.split(".")[:end]) for x in sites for end in range(x.path.count(".") + 1)
    }
    return [module for path, module in model.named_modules() if path in paths]
