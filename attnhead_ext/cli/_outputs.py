"""Whether the files that a command is to write can be written: before the work, not after it."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from attnhead_ext._extras import require

_MODELS_OWN = (
    r"(.*config|tokenizer|vocab|.*_tokens.*|attnhead|.*\.index.*)\.json"
    r"|(merges|vocab)\.txt|.*\.(safetensors|bin|model|jinja)"
)


def require_writable(
    model: str, inputs: Sequence[Path | None], *files: Path | None, folder: Path | None = None
) -> None:
    """`folder` is to be made, and may get some of the files."""
    taken = [] if folder is None else [folder]
    if folder is not None:
        _try_writing(folder, next(x for x in (folder, *folder.absolute().parents) if x.exists()))
    of_model = [x for x in Path(model).glob("*") if re.fullmatch(_MODELS_OWN, x.name)]
    read = [x for given in filter(None, inputs) for x in (given, *given.glob("*"))]
    for file in filter(None, files):
        if _is_among(file, taken):
            raise ValueError(f"two outputs are both to be written to {file}")
        if _is_among(file, of_model):
            raise ValueError(f"cannot write {file}: it is one of the model's own files")
        if _is_among(file, read):
            raise ValueError(f"cannot write {file}: it is also an input")
        if file.is_dir():
            raise OSError(f"cannot write {file}: it is a folder")
        if folder is None or file.parent.resolve() != folder.resolve():
            _try_writing(file, file if file.exists() else file.parent)
        taken.append(file)


def require_picture(file: Path | None) -> None:
    if file is not None:
        require("hf", "matplotlib")
        if file.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"{file} must end in .png, .svg or .pdf")


def _is_among(file: Path, others: Iterable[Path]) -> bool:
    """Under any name: either may be a link, soft or hard."""
    return any(
        file.samefile(x) if file.exists() and x.exists() else file.resolve() == x.resolve()
        for x in others
    )


def _try_writing(target: Path, place: Path) -> None:
    """`place` is the target if that is there, or else the folder that it goes into."""
    if not place.exists():
        raise OSError(f"cannot write {target}: there is no folder {place}")
    if place == target and not place.is_dir():
        if not os.access(place, os.W_OK):
            raise OSError(f"cannot write {target}: it is read-only")
        return
    try:
        tempfile.TemporaryFile(dir=place).close()
    except OSError as error:
        raise OSError(f"cannot write {target}: {error.strerror}") from error
