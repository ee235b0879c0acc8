"""Filling a folder with a model, so that no part of one is left to load after an interruption.

The folder may be a mount point, or lie in a read-only one, so the draft is made inside it.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Folder = str | os.PathLike[str]

_DRAFT = ".attnhead-draft"
_JOURNAL = ".attnhead-unfinished"  # locked by the writer; lists the files that leave the draft
_MOVED_LAST = "config.json"  # nothing loads without it


def require_unused(folder: Folder) -> None:
    """What a killed process has left does not count."""
    path = Path(folder)
    if path.exists() and not (
        path.is_dir() and {*path.iterdir()} <= {path / _JOURNAL, *_unfinished(path)}
    ):
        raise FileExistsError(f"{path} is there already, and must be a new or an empty folder")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Gives a draft, whose files move into the folder once all of them are written."""
    require_unused(folder)
    made, draft = [x for x in (folder, *folder.parents) if not x.exists()], folder / _DRAFT
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _JOURNAL).open("a", encoding="utf-8") as journal:
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is saving into {folder}") from None
        except OSError:  # some network file systems have no locks
            pass
        try:
            require_unused(folder)  # which another process may have filled meanwhile
            _clear(folder)
            draft.mkdir()
            yield draft
            files = sorted(draft.iterdir(), key=lambda x: x.name == _MOVED_LAST)
            print(*(x.name for x in files), sep="\n", file=journal, flush=True)
            for file in files:
                file.rename(folder / file.name)
            draft.rmdir()
            (folder / _JOURNAL).unlink()
        except BaseException:
            _clear(folder)
            (folder / _JOURNAL).unlink(missing_ok=True)
            for path in made:
                with suppress(OSError):
                    path.rmdir()
            raise


def _unfinished(folder: Path) -> list[Path]:
    if not (folder / _JOURNAL).exists():
        return []
    names = {_DRAFT, *(folder / _JOURNAL).read_text(encoding="utf-8").splitlines()}
    return [x for x in folder.iterdir() if x.name in names]


def _clear(folder: Path) -> None:
    for path in _unfinished(folder):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
