"""Whether the files that a command is to write can be written: before the work, not after it."""

import os
import re
import tempfile
from pathlib import Path

from attnhead_ext._extras import require

_MODELS_OWN = (
    r"(.*config|tokenizer|vocab|.*_tokens.*|attnhead|.*\.index.*)\.json"
    r"|(merges|vocab)\.txt|.*\.(safetensors|bin|model|jinja)"
)


def require_writable(model: str, *files: Path | None, folder: Path | None = None) -> None:
    """`folder` is to be made, and may get some of the files."""
    taken = set() if folder is None else {folder.resolve()}
    if folder is not None:
        _try_writing(folder, next(x for x in (folder, *folder.absolute().parents) if x.exists()))
    for file in filter(None, files):
        if file.resolve() in taken:
            raise ValueError(f"two outputs are both to be written to {file}")
        if _is_part_of(model, file):
            raise ValueError(f"cannot write {file}: it is one of the model's own files")
        if file.is_dir():
            raise OSError(f"cannot write {file}: it is a folder")
        if folder is None or file.parent.resolve() != folder.resolve():
            _try_writing(file, file if file.exists() else file.parent)
        taken.add(file.resolve())


def require_picture(file: Path | None) -> None:
    if file is not None:
        require("hf", "matplotlib")
        if file.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"{file} must end in .png, .svg or .pdf")


def _is_part_of(model: str, file: Path) -> bool:
    """Either may be a link, as in the hub's cache."""
    own = (x for x in Path(model).glob("*") if re.fullmatch(_MODELS_OWN, x.name))
    return file.resolve() in {x.resolve() for x in own}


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
