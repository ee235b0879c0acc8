"""`attnhead show`"""

from pathlib import Path
from typing import Any

from attnhead_ext.capture import locate, parse_name
from attnhead_ext.cli import _outputs, _session
from attnhead_ext.cli._source import open_source
from attnhead_ext.viewer import Reading, draw, title_of


def show(name: str, device: str, head: str, output: Path, **source: Any) -> None:
    parse_name(head)
    if all(source[x] is None for x in ("text", "file", "image")):
        raise ValueError("show needs --text, --file or --image")
    _outputs.require_picture(output)
    _outputs.require_writable(name, [source["file"], source["image"]], output)
    heads, _, document = open_source(name, device, "show", **source)
    attached = heads._attached
    index, _ = locate(attached.layers, head)
    with _session.status("drawing"):
        reading = Reading(attached, document, only_layer=index)
        draw(reading, head, f"{title_of(attached)}, head {head}", output)
