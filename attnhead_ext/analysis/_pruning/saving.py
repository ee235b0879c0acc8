"""`Heads.save`"""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from attnhead_ext import spec
from attnhead_ext.analysis._model import Attached
from attnhead_ext.analysis._pruning.portable import plain_model
from attnhead_ext.analysis._pruning.records import PREFIX
from attnhead_ext.hooks import Layer

MANIFEST, FORMAT = "attnhead.json", 2
# Part of the weights' file name, so that transformers alone finds none and raises.
VARIANT = "attnhead"

Folder = str | os.PathLike[str]


def require_unused(folder: Folder) -> None:
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} is there already, and must be a new or an empty folder")


def kept_heads(layers: Sequence[Layer]) -> list[list[int] | None]:
    return [list(layer.heads) if layer.is_pruned else None for layer in layers]


def save(attached: Attached, folder: Folder, tokenizer: Any, portable: bool) -> None:
    spec.require_flag("portable", portable)
    attached.transformers_layers("save")
    model = attached.model
    _require_loadable(model)
    require_unused(folder)
    with _filling(Path(folder)) as draft:
        if portable:
            plain_model(attached).save_pretrained(draft)
        else:
            model.save_pretrained(draft, variant=VARIANT)
            facts = {"format": FORMAT, "class": type(model).__name__}
            manifest = json.dumps(facts | {"kept_heads": kept_heads(attached.layers)})
            (draft / MANIFEST).write_text(manifest + "\n", encoding="utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)


def _require_loadable(model: Any) -> None:
    import transformers

    kind = type(model)
    if getattr(transformers, kind.__name__, None) is not kind:
        raise NotImplementedError(f"{kind.__name__} is no class of transformers, so it cannot load")
    if hasattr(model.config, "quantization_config"):  # which says how its weights are named
        return
    with torch.device("meta"):
        expected = kind(copy.deepcopy(model.config)).state_dict().keys()
    if odd := sorted(x for x in expected ^ model.state_dict().keys() if PREFIX not in x):
        raise NotImplementedError(
            f"this model differs from a new {kind.__name__} in {odd[0]}, so it could not load. "
            "First merge any adapters, and remove any mask or parametrization"
        )


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Gives a draft, whose files move into the folder once all of them are written."""
    made = [x for x in (folder, *folder.parents) if not x.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".attnhead-", dir=folder) as draft:
            yield Path(draft)
            for file in list(Path(draft).iterdir()):
                shutil.move(file, folder)
    except BaseException:
        for path in made:
            with suppress(OSError):
                path.rmdir()
        raise
