"""`attnhead scan`"""

import json
from pathlib import Path
from typing import Any

from attnhead_ext.analysis import attach, json_rows, repeated_tokens, report, text_model
from attnhead_ext.cli import _outputs, _session

TEXT = (
    "Captain Orla Venn sailed the Grey Heron past Tolmouth at dawn. By noon the fog had lifted, "
    "and Captain Orla Venn sailed the Grey Heron back to Tolmouth."
)


def scan(name: str, device: str, json_file: Path | None, output: Path | None, text: str) -> None:
    _outputs.require_writable(name, json_file, output)
    _session.require_text(text)
    model, tokenizer = _session.open_model(name, device, "scan")
    heads = attach(model)
    with _session.status("scanning"):
        scores = heads.scan()
    if json_file is not None:
        content = {"model": name, "recipe": scores.recipe, "heads": json_rows(scores)}
        json_file.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    if output is not None:
        output.write_text(_page(heads, tokenizer, name, scores, text), encoding="utf-8")
    print(scores, flush=True)  # last, since a pipe may be closed


def _page(heads: Any, tokenizer: Any, name: str, scores: Any, text: str) -> str:
    if tokenizer is None:
        length = min(scores.recipe["length"], 15)
        tokens, _ = repeated_tokens(
            text_model(heads._attached, "scan"), 1, length, 0, scores.recipe["start_token"]
        )
        labels = list(map(str, tokens[0].tolist()))
    else:
        tokens, labels = _session.tokenized(tokenizer, text)
    with _session.status("writing the report"):
        return report(heads, name, scores, tokens, labels)
