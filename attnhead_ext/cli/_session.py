"""What the commands on models share: opening one, checking text, and showing progress."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from attnhead_ext._extras import require
from attnhead_ext.capture import own_tokenizer, text_model
from attnhead_ext.heads import attach, load

Item = TypeVar("Item")

TEXT = (
    "Captain Orla Venn sailed the Grey Heron past Tolmouth at dawn. By noon the fog had lifted, "
    "and Captain Orla Venn sailed the Grey Heron back to Tolmouth."
)


def open_model(name: str, device: str) -> Any:
    """Attachment, in the class that it was saved from."""
    require("hf", "transformers")
    import transformers

    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU")
    transformers.logging.set_verbosity_error()
    if not Console(stderr=True).is_terminal:
        transformers.logging.disable_progress_bar()
    with opening(f"cannot load {name} from a folder or the hub"):
        return load(name).to(device)


def open_text_model(name: str, device: str, task: str) -> tuple[Any, Any]:
    """With its tokenizer, or None."""
    model = open_model(name, device)
    text_model(attach(model)._attached, task)
    with opening(f"cannot load the tokenizer of {name}"):
        has_files = Path(name, "tokenizer.json").exists()
        return model, own_tokenizer(model, is_expected=has_files)


@contextmanager
def opening(failure: str) -> Iterator[None]:
    """transformers reports a damaged file in any way at all."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error) or "no cause was given", 300)
        raise OSError(f"{failure}: {type(error).__name__}: {cause}") from error


def require_tokenizer(tokenizer: Any, name: str) -> None:
    if tokenizer is None:
        raise ValueError(f"{name} has no tokenizer, and this needs one to read text")


def text_of(text: str | None, file: Path | None) -> str:
    """From --text or --file, or else our own."""
    text = TEXT if text is None else text
    try:
        text = text if file is None else file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error.reason}); save it as that") from error
    require_text(text)
    if not text.strip():
        raise ValueError(f"{file or '--text'} is empty")
    return text


def require_text(text: str) -> None:
    """Python keeps an argument's stray bytes as surrogates."""
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("--text is not UTF-8")


def status(text: str) -> Any:
    return Console(stderr=True).status(text)


def progress(items: Sequence[Item], text: str) -> Iterable[Item]:
    """Refreshed only between items, so that no thread competes with a timing."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"{text}...")
    return track(
        items,
        text,
        auto_refresh=False,
        transient=True,
        console=console,
        disable=not console.is_terminal,
    )
