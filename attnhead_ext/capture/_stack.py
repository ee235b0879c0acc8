"""Numbering layers by their blocks, in a model that is one stack of those."""

from collections.abc import Sequence

from torch import nn

from attnhead_ext.capture._layer import Layer, Site


def stack_of(model: nn.Module, sites: Sequence[Site]) -> tuple[str, list[int]] | None:
    """The path of the list of blocks, and each site's block. None if no list has all the sites,
    with at most one in each block."""
    paths, module = [site.path.split(".") for site in sites], model
    for depth, names in enumerate(zip(*paths, strict=False)):
        is_alike = isinstance(module, nn.Sequential) and len({*map(type, module)}) == 1
        is_list = isinstance(module, nn.ModuleList) or is_alike
        if is_list and len(set(names)) == len(names) and all(map(str.isdecimal, names)):
            return ".".join(paths[0][:depth]), [*map(int, names)]
        if len(set(names)) > 1:
            break
        module = getattr(module, names[0], nn.Identity())
    return None


def numbered(model: nn.Module, sites: Sequence[Site]) -> list[Site]:
    """By the layers' numbers. A block with no attention has a site with no heads."""
    if (stack := stack_of(model, sites)) is None:
        return list(sites)
    path, blocks = stack
    of_block = dict(zip(blocks, sites, strict=True))
    listed: Sequence[nn.Module] = model.get_submodule(path)  # type: ignore[assignment]
    if max(blocks) >= len(listed):  # it has lost blocks, which the attachment refuses by name
        return list(sites)
    return [
        of_block.get(at) or Site(f"{path}.{at}", block, Layer(None, 0, ()))
        for at, block in enumerate(listed)
    ]
