"""How to call a transformers model, or a wrapper such as peft's that passes everything on."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture._inputs import Arguments, Inputs, Interface, Labelled
from attnhead_ext.capture._transformers.layers import is_transformers_model

_TOKENS, _AUDIO_SAMPLES = 8, 4000  # of a made-up example
_PLACEHOLDERS = [f"{x}_token_{y}" for x in ("image", "video", "audio") for y in ("id", "index")]


def placeholder_ids(config: Any) -> list[int]:
    """The tokens that stand for a picture's features in a text, or for a sound's."""
    known = (getattr(config, name, None) for name in _PLACEHOLDERS)
    return sorted({x for x in known if isinstance(x, int)})


def are_placeholders(config: Any, ids: Tensor) -> Tensor:
    return torch.isin(ids, ids.new_tensor(placeholder_ids(config)))


def interface_of(model: nn.Module) -> Interface:
    has_its_conventions = isinstance(getattr(model, "main_input_name", None), str)
    return TransformersInterface(model) if has_its_conventions else Interface(model)


def predicts_next_token(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def could_be_on_hub(name: str) -> bool:
    """Whether it has the form of a name there, as a short relative path has too."""
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def name_of_cache_argument(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class TransformersInterface(Interface):
    """All arguments go by name."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_encoder_decoder = bool(getattr(model.config, "is_encoder_decoder", False))

    def on_device(self, inputs: Inputs) -> Any:
        if isinstance(inputs, Tensor):
            inputs = {self.model.main_input_name: inputs}
        elif isinstance(inputs, tuple | list):
            parameters = inspect.signature(self.model.forward).parameters.values()
            names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
            if len(inputs) > len(names) or not all(isinstance(x, Tensor | None) for x in inputs):
                raise TypeError(
                    f"an input is a {type(inputs).__name__} that does not fit "
                    f"{type(self.model).__name__}.forward, and must be a tensor or a dict of them"
                )
            inputs = dict(zip(names, inputs, strict=False))
        return super().on_device(inputs)

    def arguments(self, inputs: Inputs) -> Arguments:
        return Arguments((), self.on_device(inputs))

    def repeatable(self, inputs: Inputs) -> Arguments:
        arguments = super().repeatable(inputs)
        if _has_cache(arguments):
            raise ValueError("the input has a cache, which each run would change: give all tokens")
        if "use_cache" in inspect.signature(self.model.forward).parameters:
            arguments.named["use_cache"] = False
        return arguments

    def packable(self, inputs: Inputs) -> Arguments:
        arguments = self.arguments(inputs)
        if arguments.named.get("position_ids") is not None and not _has_cache(arguments):
            arguments.named.setdefault("use_cache", False)  # with a cache, it packs nothing
        return arguments

    def for_attention_alone(
        self, arguments: Arguments, needed: Collection[nn.Module]
    ) -> tuple[nn.Module, Arguments]:
        model = self.model
        if self.is_encoder_decoder and arguments.named.get("labels") is not None:
            return model, arguments  # it makes its decoder's input of them
        named = {name: x for name, x in arguments.named.items() if name != "labels"}
        if is_transformers_model(model):
            outside = set(model.modules()) - set(model.base_model.modules())
            model = model.base_model if outside.isdisjoint(needed) else model
        return model, arguments._replace(named=named)

    def for_last_logits(self, arguments: Arguments) -> Arguments:
        model = self.model
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # for peft
        savings: dict[str, Any] = {"use_cache": False}
        savings |= {"logits_to_keep": 1} if predicts_next_token(model) else {}
        takes = inspect.signature(inner.forward).parameters
        return Arguments((), arguments.named | {x: savings[x] for x in savings if x in takes})

    def labelled(self, arguments: Arguments, is_causal: bool) -> Labelled:
        named, shifts = dict(arguments.named), predicts_next_token(self.model)
        labels = named.get("labels") if self.is_encoder_decoder else named.pop("labels", None)
        labels = named.get("input_ids") if shifts and labels is None else labels
        return Labelled(Arguments((), named), labels, shifts, named.get("attention_mask"))

    def logits(self, outputs: Any) -> Any:
        return outputs.get("logits") if isinstance(outputs, Mapping) else None

    def has_pictures_in_text(self, arguments: Arguments) -> bool:
        names = [name for name, x in arguments.named.items() if x is not None]
        return "input_ids" in names and any(name.startswith("pixel_values") for name in names)

    def made_up_example(self) -> Arguments:
        return _WithTowers((), _random_inputs(self.model))

    def freezable_parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters()) if is_transformers_model(self.model) else []


class _WithTowers(Arguments):
    """Each family has its own way to put a picture into a text, so its tower runs by itself."""

    def given_to(self, model: Any) -> Any:
        has_no_picture = "pixel_values" not in self.named
        vision = getattr(model.config, "vision_config", None) if has_no_picture else None
        parts = (x for x in model.modules() if is_transformers_model(x))
        tower: Any = next((x for x in parts if type(x.config) is type(vision)), None)
        if tower is not None and (inputs := _random_inputs(tower)):
            weight = next(tower.parameters())
            tower(
                **{
                    x: y.to(weight if y.is_floating_point() else weight.device)
                    for x, y in inputs.items()
                }
            )
        return super().given_to(model)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Arguments:
        return _WithTowers(*super().with_tensors(change))


def _has_cache(arguments: Arguments) -> bool:
    return any(arguments.named.get(name) is not None for name in ("past_key_values", "cache"))


def _random_inputs(model: Any) -> dict[str, Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    takes = {*inspect.signature(model.forward).parameters}
    sizes = ("spatial_merge_size", "in_channels", "temporal_patch_size", "patch_size")
    # A tower that takes its patches in a row, as Qwen-VL's does.
    if {"hidden_states", "grid_thw"} <= takes and all(hasattr(config, x) for x in sizes):
        side = 2 * config.spatial_merge_size
        size = config.in_channels * config.temporal_patch_size * config.patch_size**2
        patches = torch.randn(side * side, size, generator=generator)
        return {"hidden_states": patches, "grid_thw": torch.tensor([[1, side, side]])}
    takes.add(model.main_input_name)
    inputs = {}
    vocabulary = getattr(config.get_text_config(), "vocab_size", 0)
    for name in takes & {"input_ids", "decoder_input_ids"} if vocabulary else ():
        inputs[name] = torch.arange(_TOKENS)[None].mul(7).add(5) % vocabulary
    shapes: dict[str, tuple[int, ...]] = {}
    vision = getattr(config, "vision_config", config)
    if size := getattr(vision, "image_size", None):
        sides = (size, size) if isinstance(size, int) else size
        if getattr(config, "image_token_id", None) is None:  # or the text must have room for it
            shapes["pixel_values"] = (1, getattr(vision, "num_channels", 3), *sides)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shapes["input_features"] = (1, config.num_mel_bins, 2 * config.max_source_positions)
    if hasattr(config, "conv_kernel"):
        shapes["input_values"] = (1, _AUDIO_SAMPLES)
    inputs |= {x: torch.randn(shapes[x], generator=generator) for x in shapes if x in takes}
    is_tower = not vocabulary and "pixel_values" in inputs
    return inputs if is_tower or model.main_input_name in inputs else {}
