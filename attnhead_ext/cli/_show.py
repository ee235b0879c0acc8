"""`attnhead show`"""

from pathlib import Path
from typing import Any

from attnhead_ext.analysis import Reading, draw, parse_name, title_of
from attnhead_ext.cli import _outputs, _session
from attnhead_ext.cli._source import open_source


def show(name: str, device: str, head: str, output: Path, **source: Any) -> None:
    parse_name(head)
    _outputs.require_picture(output)
    _outputs.require_writable(name, [source["file"], source["image"]], output)
    heads, document, _ = open_source(name, device, "show", **source)
    attached = heads._attached
    index, _ = attached.locate(head)
    with _session.status("drawing"):
        reading = Reading(attached, document, only_layer=index)
        draw(reading, head, f"{title_of(attached)}, head {head}", output)
