"""`attnhead scan`"""

import json
from pathlib import Path
from typing import Any

from attnhead_ext.capture import text_model
from attnhead_ext.cli import _outputs, _session
from attnhead_ext.heads import attach
from attnhead_ext.probing import json_rows, repeated_tokens
from attnhead_ext.viewer import documents, page_to_send, title_of


def scan(
    name: str,
    device: str,
    json_file: Path | None,
    output: Path | None,
    text: str | None,
    file: Path | None,
) -> None:
    if output is None and (text, file) != (None, None):
        raise ValueError(
            "--text and --file are for the page that -o writes. The scores use neither"
        )
    _outputs.require_writable(name, [file], json_file, output)
    shown = _session.text_of(text, file)
    model, tokenizer = _session.open_text_model(name, device, "scan")
    if (text, file) != (None, None):
        _session.require_tokenizer(tokenizer, name)
    heads, document = attach(model), None
    if output is not None and tokenizer is not None:
        document = documents.Reader(heads._attached, tokenizer).document(shown)
    with _session.status("scanning"):
        scores = heads.scan()
    if output is not None:
        with _session.status("writing the page"):
            document = document or _repeated_tokens(heads._attached, scores)
            page_to_send(heads._attached, document, tokenizer, scores).save(output)
    if json_file is not None:
        title = title_of(heads._attached)
        content = {"model": title, "recipe": scores.recipe, "heads": json_rows(scores)}
        json_file.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    print(scores, flush=True)  # last, since a pipe may be closed


def _repeated_tokens(attached: Any, scores: Any) -> documents.Document:
    length, start = min(scores.recipe["length"], 15), scores.recipe["start_token"]
    tokens, _ = repeated_tokens(text_model(attached, "scan"), 1, length, 0, start)
    model = attached.model
    return documents.of_tokens(tokens.to(model.device), model.config.is_encoder_decoder)
