"""What `show` and `view` have a model read: a text or a file of text, an image, or both."""

from pathlib import Path
from typing import Any, NamedTuple

from attnhead_ext.capture import placeholder_ids
from attnhead_ext.cli import _session
from attnhead_ext.heads import attach
from attnhead_ext.viewer import documents

_QUESTION = "What is in this picture?"


class Opened(NamedTuple):
    heads: Any
    reader: documents.Reader
    document: documents.Document


def open_source(
    name: str,
    device: str,
    task: str,
    text: str | None,
    file: Path | None,
    image: Path | None,
    target: str | None,
    generate: int = 0,
) -> Opened:
    _session.require_text(target or "")
    if image is None or (text, file) != (None, None):
        text = _session.text_of(text, file)
    if image is None:
        model, processor = _session.open_text_model(name, device, task)
        _session.require_tokenizer(processor, name)
        picture = None
    else:
        if target is not None:
            raise ValueError("--target goes with a text, and not with --image")
        model = _session.open_model(name, device)
        picture, processor = _open_image(name, model, image)
        if text is None and model.main_input_name == "input_ids":
            text = _QUESTION
    reader = documents.Reader((heads := attach(model))._attached, processor, picture, generate)
    with _session.status("writing" if generate else "reading"):
        return Opened(heads, reader, reader.document(text, target))


def _open_image(name: str, model: Any, file: Path) -> tuple[Any, Any]:
    """With the model's processor."""
    from PIL import Image
    from transformers import AutoImageProcessor, AutoProcessor

    is_for_images = model.main_input_name == "pixel_values"
    if not (is_for_images or placeholder_ids(model.config)):
        raise ValueError(f"{name} reads no images; give it --text")
    with _session.opening(f"cannot read {file}"), Image.open(file) as picture:
        picture.load()
    with _session.opening(f"cannot load the image processor of {name}"):
        kind: Any = AutoImageProcessor if is_for_images else AutoProcessor
        return picture, kind.from_pretrained(name, trust_remote_code=False)
