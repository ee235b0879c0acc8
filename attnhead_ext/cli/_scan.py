"""`attnhead scan`"""

import json
import sys
from pathlib import Path
from typing import Any

from attnhead_ext.analysis import (
    attach,
    documents,
    json_rows,
    page_to_send,
    repeated_tokens,
    text_model,
)
from attnhead_ext.cli import _outputs, _session

TEXT = (
    "Captain Orla Venn sailed the Grey Heron past Tolmouth at dawn. By noon the fog had lifted, "
    "and Captain Orla Venn sailed the Grey Heron back to Tolmouth."
)


def scan(
    name: str,
    device: str,
    json_file: Path | None,
    output: Path | None,
    text: str,
    file: Path | None,
) -> None:
    _outputs.require_writable(name, json_file, output)
    text = text if output is None else _session.text_of(text, file)
    model, tokenizer = _session.open_text_model(name, device, "scan")
    heads = attach(model)
    with _session.status("scanning"):
        scores = heads.scan()
    if json_file is not None:
        content = {"model": name, "recipe": scores.recipe, "heads": json_rows(scores)}
        json_file.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    if output is not None:
        with _session.status("writing the page"):
            document = _document(heads._attached, tokenizer, scores, text)
            page_to_send(heads._attached, document, tokenizer, scores).save(output)
        print(document.notice, end="\n" * bool(document.notice), file=sys.stderr)
    print(scores, flush=True)  # last, since a pipe may be closed


def _document(attached: Any, tokenizer: Any, scores: Any, text: str) -> documents.Document:
    if tokenizer is not None:
        return documents.of_text(attached, tokenizer, text, may_cut=True)
    length, start = min(scores.recipe["length"], 15), scores.recipe["start_token"]
    tokens, _ = repeated_tokens(text_model(attached, "scan"), 1, length, 0, start)
    model = attached.model
    return documents.of_tokens(tokens.to(model.device), model.config.is_encoder_decoder)
