"""What `show` and `view` have a model read: a text, a file of text, or an image."""

from pathlib import Path
from typing import Any, NamedTuple

from attnhead_ext.cli import _session
from attnhead_ext.heads import attach
from attnhead_ext.viewer import documents


class Opened(NamedTuple):
    heads: Any
    document: documents.Document
    tokenizer: Any  # None for an image


def open_source(
    name: str,
    device: str,
    task: str,
    text: str | None,
    file: Path | None,
    image: Path | None,
    target: str | None,
) -> Opened:
    if image is not None:
        if target is not None:
            raise ValueError("--target goes with a text, and not with --image")
        return _of_image(name, device, image)
    text = _session.text_of(text, file)
    _session.require_text(target or "")
    model, tokenizer = _session.open_text_model(name, device, task)
    _session.require_tokenizer(tokenizer, name)
    heads = attach(model)
    return Opened(heads, documents.of_text(heads._attached, tokenizer, text, target), tokenizer)


def _of_image(name: str, device: str, file: Path) -> Opened:
    heads = attach(model := _session.open_model(name, device))
    from PIL import Image, ImageOps
    from transformers import AutoImageProcessor

    if model.main_input_name != "pixel_values":
        raise ValueError(f"{name} reads no images; give it --text")
    with _session.opening(f"cannot read {file}"), Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored).convert("RGB")
    with _session.opening(f"cannot load the image processor of {name}"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return Opened(heads, documents.of_image(heads._attached, processor, image), None)
