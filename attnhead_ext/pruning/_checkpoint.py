"""What a saved model's files say of it, in a folder or on the hub, before any weight is loaded."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhead_ext.capture import could_be_on_hub, records
from attnhead_ext.compat import transformers_internals
from attnhead_ext.pruning._folders import Folder
from attnhead_ext.pruning._saving import FORMAT, MANIFEST, VARIANT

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


class Checkpoint:
    def __init__(self, folder: Folder, options: dict[str, Any]) -> None:
        """`options` are those of `from_pretrained`."""
        self.name, self._options = os.fspath(folder), options
        self._where = {name: options[name] for name in _WHERE if name in options}
        is_hub_name = isinstance(folder, str) and could_be_on_hub(folder)
        if Path(folder).is_file():
            raise NotADirectoryError(f"{folder} is a file, and must be a model's folder")
        if not (is_hub_name or Path(folder).is_dir()):
            raise FileNotFoundError(f"there is no folder {folder}")
        manifest = _read_manifest(self._file(MANIFEST))
        files = self._weights(options.get("variant"))
        # `save` fills an empty folder, so weights that save_pretrained put beside ours are newer.
        self.is_ours = not files and manifest is not None and "variant" not in options
        self.records = _read_records(self._weights(VARIANT) if self.is_ours else files)
        # Such weights from the first release have no records, and the manifest is all there is.
        is_needed = manifest is not None and manifest.format == 1 and not self.records
        self.manifest = manifest if self.is_ours or is_needed else None

    def model_class(self) -> Any:
        import transformers

        if self.manifest is not None and self.is_ours:
            return self.manifest.kind
        config = self._options.get("config", self.name)
        if not isinstance(config, transformers.PreTrainedConfig):
            if Path(self.name).is_dir() and self._file(transformers.CONFIG_NAME) is None:
                raise FileNotFoundError(
                    f"{self.name} has no {MANIFEST} or config.json, so it holds no model"
                )
            config = transformers.AutoConfig.from_pretrained(
                config, trust_remote_code=False, **self._where
            )
        saved_as = (config.architectures or [""])[0]
        return _class_named(saved_as) or transformers.MODEL_MAPPING[type(config)]

    def _file(self, name: str) -> str | None:
        return transformers_internals.file_of_model(self.name, name, **self._where)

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


def _class_named(name: str) -> Any:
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
            if (kind := _class_named(manifest["class"])) is None:
                raise TypeError(f"{manifest['class']} is no model")
            heads = [x if x is None else [*map(int.__index__, x)] for x in manifest["kept_heads"]]
            return Manifest(version, kind, heads)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}") from error
    raise ValueError(
        f"{file} has format {version!r}, and this attnhead_ext reads only up to {FORMAT}"
    )
