"""`attnhead show`"""

from pathlib import Path

from attnhead_ext.analysis import attach, draw, most_tokens, parse_name, pooled_pattern
from attnhead_ext.cli import _outputs, _session


def show(name: str, device: str, head: str, text: str, output: Path) -> None:
    parse_name(head)
    _outputs.require_picture(output)
    _outputs.require_writable(name, output)
    _session.require_text(text)
    model, tokenizer = _session.open_model(name, device, "show")
    _session.require_tokenizer(tokenizer, name)
    tokens, labels = _session.tokenized(tokenizer, text)
    if len(labels) > most_tokens(model):
        raise ValueError(
            f"--text has {len(labels):,} tokens, and {name} takes {most_tokens(model):,}"
        )
    with _session.status("drawing"):
        cells, pool = pooled_pattern(attach(model)._attached, head, tokens)
        draw(cells, pool, labels, f"{name}, head {head}", output)
