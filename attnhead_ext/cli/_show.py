"""`attnhead show`"""

from pathlib import Path

from attnhead_ext._extras import require
from attnhead_ext.analysis import _picture
from attnhead_ext.analysis._heads import attach
from attnhead_ext.analysis._model import parse_name
from attnhead_ext.analysis._scan import most_tokens
from attnhead_ext.cli import _session


def show(name: str, device: str, head: str, text: str, output: Path) -> None:
    require("hf", "matplotlib")
    parse_name(head)
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{output} must end in .png, .svg or .pdf")
    _session.require_writable(output)
    model, tokenizer = _session.open_model(name, device, "show")
    _session.require_tokenizer(tokenizer, name)
    tokens, labels = _session.tokenized(tokenizer, text)
    if len(labels) > most_tokens(model):
        raise ValueError(
            f"--text has {len(labels):,} tokens, and {name} takes {most_tokens(model):,}"
        )
    with _session.status("drawing"):
        cells, pool = _picture.pooled_pattern(attach(model)._attached, head, tokens)
        _picture.draw(cells, pool, labels, f"{name}, head {head}", output)
