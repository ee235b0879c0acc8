"""Where on a picture each of its tokens lies, found by running the processor and the model.

The processor gets pictures whose brightness is their own x or y, which shows where each of its
numbers came from through any resizing, cropping and tiling. Then the model runs with its tower's
blocks skipped, so that a token depends on its own pixels alone, and gradients show which those are.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhead_ext.capture import Attachment, in_place_of_forward, in_this_thread, stack_of
from attnhead_ext.probing import differentiating, hidden_runs


def readable(image: Any) -> Any:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    import numpy
    from PIL import Image, ImageOps

    if not isinstance(image, Image.Image):
        raise TypeError(f"image is a {type(image).__name__}, and must be a PIL image")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # convert would cut all above 255 off
        values = numpy.asarray(image, dtype=float)
        image = Image.fromarray(
            (255 * values.clip(0) / (values.max() or 1)).round().astype("uint8")
        )
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "white"), image.convert("RGBA")
    ).convert("RGB")


def boxes_of_tokens(
    attached: Attachment,
    inputs: Mapping[str, Tensor],
    places: Tensor,
    size: tuple[int, int],
    pixels_of: Callable[[Any], Tensor],
) -> dict[int, list[float]]:
    """See Side.boxes. `places` are the picture's tokens, and `pixels_of` runs the processor."""
    x, y, is_inside = _origins(size, pixels_of)
    owners = _owners(attached, inputs, places).flatten()
    is_used = is_inside & (owners >= 0)
    if not is_used.any():
        _refuse(attached, "none of its tokens depends on the picture's pixels")
    owners, points = owners[is_used], torch.stack([x, y], 1)[is_used].double()
    counts = owners.bincount(minlength=len(places))[:, None]
    middles, squares = (
        points.new_zeros(len(places), 2).index_add(0, owners, own) / counts
        for own in (points, points**2)
    )
    # The extremes have only 8 bits, and would leave seams. An even spread reaches √3 deviations.
    reaches = (3 * (squares - middles**2).clamp(min=0)).sqrt()
    boxes = torch.cat([middles - reaches, middles + reaches], 1).clamp(0, 1).round(decimals=4)
    # A token of padding, or one that only ends a row, has no box.
    return {at: box for at, box in zip(places.tolist(), boxes.tolist(), strict=True) if box[0] >= 0}


def _origins(size: tuple[int, int], pixels_of: Callable[[Any], Tensor]) -> tuple[Tensor, ...]:
    """For each of the processor's numbers: its x and y from 0 to 1, and if it is no padding."""
    from PIL import Image

    def processed(brightness: Tensor) -> Tensor:
        grey = (255 * brightness).round().byte().expand(size[::-1]).contiguous()
        return pixels_of(Image.fromarray(grey.numpy()).convert("RGB")).flatten().float()

    across, down = ((torch.arange(count) + 0.5) / count for count in size)
    black, white, x, y = map(processed, (torch.zeros(()), torch.ones(()), across, down[:, None]))
    contrast = white - black
    return (x - black) / contrast, (y - black) / contrast, contrast > contrast.max() / 2


class _HasEmbedded(Exception):
    """Ends a run before its text's layers."""


def _owners(attached: Attachment, inputs: Mapping[str, Tensor], places: Tensor) -> Tensor:
    """For each pixel, the one among `places` that depends on it, or -1. It is found bit by bit."""
    with differentiating(attached.model):
        # Copies, as autograd takes no tensor that was made in inference mode.
        inputs, places = {x: y.clone() for x, y in inputs.items()}, places.clone()
        pixels = inputs["pixel_values"].requires_grad_()
        rows = _embedded(attached, inputs)[0, places]
        if not rows.requires_grad:
            _refuse(attached, "its tower runs without gradients")
        seeds = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0)).to(rows)
        numbers, owners = torch.arange(len(places)), torch.zeros(pixels.shape, dtype=torch.long)
        is_used = torch.zeros_like(owners, dtype=torch.bool)
        for bit in (1 << x for x in range(len(places).bit_length())):
            has_bit = (numbers & bit > 0)[:, None].to(rows.device)
            with_it, without = (
                torch.autograd.grad(rows, pixels, seeds * x, retain_graph=True)[0].ne(0).cpu()
                for x in (has_bit, ~has_bit)
            )
            if (with_it & without).any():
                _refuse(attached, "several of its tokens share pixels, as after a resampler")
            owners += bit * with_it
            # A sum that rounds to exactly 0 would lose a bit.
            is_used = (with_it | without) & (is_used if bit > 1 else True)
    return owners.where(is_used, -1)


def _embedded(attached: Attachment, inputs: Mapping[str, Tensor]) -> Tensor:
    """[1, tokens, d_model], as the text's layers would get them."""
    model, found = attached.model, list[Tensor]()
    # An encoder with no stack, such as SigLIP's pooling, comes after the tokens are made.
    tower = [
        x for x in attached.sites if x.layer.kind == "encoder" and x.path in attached.models.layers
    ]
    if not tower or (stack := stack_of(model, tower)) is None:
        _refuse(attached, "its pictures do not go through one stack of blocks")

    def skipped(_: object, *given: Any, **options: Any) -> Any:
        return given[0] if given else options["hidden_states"]

    def stop(_: object, __: object, options: dict[str, Any]) -> None:
        found.append(options["inputs_embeds"])
        raise _HasEmbedded

    with ExitStack() as hooks, suppress(_HasEmbedded), hidden_runs(attached, unedited=True):
        for block in model.get_submodule(stack[0]).children():
            hooks.enter_context(in_place_of_forward(block, skipped))
        decoder = model.get_decoder()
        hooks.enter_context(
            decoder.register_forward_pre_hook(in_this_thread(stop), with_kwargs=True)
        )
        model(**inputs, use_cache=False)
    return found[0]


def _refuse(attached: Attachment, cause: str) -> NoReturn:
    raise NotImplementedError(
        f"view cannot place this {attached.family} model's tokens on the picture: {cause}"
    )
