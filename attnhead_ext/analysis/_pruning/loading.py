"""`load`: builds a model with the heads that its weights have, for transformers to load into."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext import hf
from attnhead_ext.analysis._finding import Site
from attnhead_ext.analysis._pruning import records
from attnhead_ext.analysis._pruning.narrowing import is_projection
from attnhead_ext.analysis._pruning.restoring import prune_to_match
from attnhead_ext.analysis._pruning.saving import FORMAT, MANIFEST, VARIANT, Folder

_WHERE = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


class Manifest(NamedTuple):
    format: int
    kind: Any
    kept_heads: list[list[int] | None]


def load(folder: Folder, options: dict[str, Any]) -> Any:
    hf.register()
    from safetensors import SafetensorError

    if "output_loading_info" in options:
        raise TypeError("load takes no output_loading_info: it raises if the weights do not fit")
    try:
        return _Checkpoint(folder, options).load()
    except SafetensorError as error:
        raise ValueError(f"the weights in {folder} are damaged: {error}") from error


class _Checkpoint:
    def __init__(self, folder: Folder, options: dict[str, Any]) -> None:
        self._name, self._options = os.fspath(folder), options
        self._where = {name: options[name] for name in _WHERE if name in options}
        is_hub_name = isinstance(folder, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", folder)
        if Path(folder).is_file():
            raise NotADirectoryError(f"{folder} is a file, and must be a model's folder")
        if not (is_hub_name or Path(folder).is_dir()):
            raise FileNotFoundError(f"there is no folder {folder}")
        self._manifest = _read_manifest(self._file(MANIFEST))
        files = self._weights(options.get("variant"))
        # `save` fills an empty folder, so weights that save_pretrained put beside ours are newer.
        self._is_ours = not files and self._manifest is not None and "variant" not in options
        self._records = _read_records(self._weights(VARIANT) if self._is_ours else files)
        if self._manifest is not None and not self._is_ours:
            self._manifest = (
                self._manifest if self._manifest.format == 1 and not self._records else None
            )

    def load(self) -> Any:
        kind = self._manifest.kind if self._manifest and self._is_ours else self._saved_class()

        def build_pruned(model: Any, *arguments: Any, **options: Any) -> None:
            kind.__init__(model, *arguments, **options)
            self._prune(model)

        members = {"__init__": build_pruned, "__module__": kind.__module__}
        ours = {"variant": VARIANT, "use_safetensors": True} if self._is_ours else {}
        reported = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = type(kind)(kind.__name__, (kind,), members).from_pretrained(
            self._name, **ours | self._options | reported
        )
        model.__class__ = kind
        self._require_fit(model, report)
        for module in model.modules():
            for name in records.records_of(module):
                records.write_buffer(module, name)
        return model

    def _prune(self, model: Any) -> None:
        layers, state = hf.find_layers(model), dict[str, Tensor]()
        sites = [Site(path, model.get_submodule(path), layer) for path, layer in layers.items()]
        names = (records.name_of_heads(0), records.INPUTS, records.OUTPUTS)
        for path, module in model.named_modules() if self._records else ():
            for name in names[:1] if path in layers else names[1:] if is_projection(module) else ():
                key = f"{path}.{name}"
                stored = key if key in self._records else hf.name_in_checkpoints(model, key)
                state |= {key: self._records[stored]} if stored in self._records else {}
        listed = None if self._manifest is None else self._manifest.kept_heads
        if listed is not None and len(listed) != len(sites):
            raise ValueError(
                f"{MANIFEST} lists {len(listed)} layers, but the model has {len(sites)}"
            )
        for index, heads in enumerate(listed or ()):
            path, _, layer = sites[index]
            if heads is not None and heads != [x for x in layer.heads if x in heads]:
                raise ValueError(f"{MANIFEST} lists heads {heads}, which layer {index} has not")
            if heads is not None and not self._records:  # format 1 has them nowhere else
                state[f"{path}.{names[0]}"] = torch.tensor(heads, device="cpu")
        prune_to_match(model, sites, state)
        if listed not in (None, [list(x.heads) if x.is_pruned else None for x in layers.values()]):
            raise ValueError(f"the weights in {self._name} do not fit {MANIFEST}: its heads differ")
        if not self._records:
            hf.expect_missing_weights(model, records.PREFIX)

    def _require_fit(self, model: Any, report: dict[str, Any]) -> None:
        faults = {name: report[f"{name}_keys"] for name in ("missing", "unexpected", "mismatched")}
        faults["mismatched"] = [key for key, *_ in faults["mismatched"]]
        if self._options.get("ignore_mismatched_sizes"):  # as for a classifier with new labels
            inner = {*map(id, model.base_model.parameters())}
            faults["mismatched"] = [
                key
                for key, x in model.named_parameters()
                if key in faults["mismatched"] and id(x) in inner
            ]
        if not (
            self._records or self._manifest
        ):  # many have the heads of other tasks, but no more layers
            own = {re.sub(r"\d+", "", key) for key in model.state_dict()}
            faults["unexpected"] = [x for x in faults["unexpected"] if re.sub(r"\d+", "", x) in own]
        against = MANIFEST if self._manifest else f"a {type(model).__name__} of its configuration"
        for fault, keys in faults.items():
            if keys:
                raise ValueError(
                    f"the weights in {self._name} do not fit {against}: {min(keys)} is {fault}"
                )

    def _saved_class(self) -> Any:
        import transformers

        config = self._options.get("config", self._name)
        if not isinstance(config, transformers.PreTrainedConfig):
            if Path(self._name).is_dir() and self._file(transformers.CONFIG_NAME) is None:
                raise FileNotFoundError(
                    f"{self._name} has no {MANIFEST} or config.json, so it holds no model"
                )
            config = transformers.AutoConfig.from_pretrained(
                config, trust_remote_code=False, **self._where
            )
        saved_as = (config.architectures or [""])[0]
        return _model_class(saved_as) or transformers.MODEL_MAPPING[type(config)]

    def _file(self, name: str) -> str | None:
        return hf.file_of_model(self._name, name, **self._where)

    def _weights(self, variant: str | None) -> list[str]:
        """Their files, in the order in which transformers looks."""
        infix = f".{variant}" if variant else ""
        if whole := self._file(f"model{infix}.safetensors"):
            return [whole]
        if index := self._file(f"model.safetensors.index{infix}.json"):
            shards = json.loads(Path(index).read_bytes())["weight_map"]
            # The first shard shows that there are weights, even if none has a record.
            needed = {
                x for at, (key, x) in enumerate(shards.items()) if at == 0 or records.PREFIX in key
            }
            return [*filter(None, map(self._file, needed))]
        pickled = self._file(f"pytorch_model{infix}.bin")
        return [pickled] if pickled else []


def _read_records(files: list[str]) -> dict[str, Tensor]:
    from safetensors import safe_open

    found: dict[str, Tensor] = {}
    for file in files:
        if file.endswith(".bin"):
            is_recent = zipfile.is_zipfile(file)  # or it is older than any record
            state = torch.load(file, "cpu", weights_only=True, mmap=True) if is_recent else {}
            return {key: x.clone() for key, x in state.items() if records.PREFIX in key}
        with safe_open(file, "pt") as weights:
            found |= {x: weights.get_tensor(x) for x in weights.keys() if records.PREFIX in x}  # noqa: SIM118
    return found


def _model_class(name: str) -> Any:
    import transformers

    kind = getattr(transformers, name, None)
    return (
        kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None
    )


def _read_manifest(file: str | None) -> Manifest | None:
    if file is None:
        return None
    try:
        manifest = json.loads(Path(file).read_bytes())
        version = manifest["format"]
        if version in range(1, FORMAT + 1):
            if (kind := _model_class(manifest["class"])) is None:
                raise TypeError(f"{manifest['class']} is no model")
            heads = [x if x is None else [*map(int.__index__, x)] for x in manifest["kept_heads"]]
            return Manifest(version, kind, heads)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}") from error
    raise ValueError(
        f"{file} has format {version!r}, and this attnhead_ext reads only up to {FORMAT}"
    )
