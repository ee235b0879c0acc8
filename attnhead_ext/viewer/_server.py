"""The page's server. It listens on this machine alone, and only to those who have its key."""

import math
import secrets
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnhead_ext._extras import require
from attnhead_ext.capture import by_layer
from attnhead_ext.probing import Scores
from attnhead_ext.viewer import _content as content
from attnhead_ext.viewer import _documents as documents
from attnhead_ext.viewer._html import page_with
from attnhead_ext.viewer._reading import Reading

_HOST = "127.0.0.1"
_MOST_BYTES = 4 << 20  # of a request
_MOST_CELLS = 512  # along a side


class ViewerState:
    """The one reading that is held. Each has a number, so a page learns when its own is gone."""

    def __init__(
        self, reader: documents.Reader, document: documents.Document, scores: Scores | None
    ) -> None:
        self._reader, self._scores = reader, scores
        self._attached, self._tokenizer = reader.attached, reader.tokenizer
        self.number, self._document = 0, document
        self.data: dict[str, Any] = {}  # what the page is told
        self._usual: tuple[str, Tensor] | None = None  # the prediction with every head on
        self._read(document, [])

    def change(self, texts: list[str] | None, off: list[str]) -> None:
        """All is checked before the present reading is given up."""
        for given in (off, [] if texts is None else texts):
            if not (isinstance(given, list) and all(isinstance(x, str) for x in given)):
                raise TypeError("texts and heads must come as lists of strings")
        by_layer(self._attached.layers, off)
        document = self._document
        if texts is not None and texts != [side.text for side in document.sides]:
            if self._tokenizer is None or len(texts) != len(document.sides):
                raise ValueError("this model does not read those texts")
            target = texts[1] if len(texts) > 1 else None
            document = self._reader.document(texts[0], target)
        before, data = self._document, self.data
        try:
            self._read(document, off)
        except Exception:
            self._read(before, data["off"])
            self.number, self.data = data["number"], data  # so the page goes on as it was
            raise

    def _read(self, document: documents.Document, off: list[str]) -> None:
        if off and document is not self._document:
            self._read(document, [])
        vars(self).pop("reading", None)  # two would take twice the memory
        self.reading = Reading(self._attached, document, off)
        chances = content.chances(self.reading, document, self._tokenizer)
        self._document, self._usual = document, self._usual if off else chances
        self.number += 1
        scores = self._scores or content.scores_on_input(self.reading)
        self.data = content.describe(self.reading, document, scores) | {
            "predictions": content.predictions(
                self._attached.model, self._tokenizer, chances, self._usual
            ),
            "off": off,
            "number": self.number,
        }

    def answer(self, question: str, given: dict[str, Any]) -> Any:
        reading = self.reading
        if question == "weighed":
            (query_side, query), key_side = given["query"], given["side"]
            shares = torch.zeros(len(reading.sides[key_side].labels))
            for key, share in given["keys"]:
                shares[self._token(key_side, key)] = share
            weights = reading.weighed(query_side, self._token(query_side, query), key_side, shares)
            return {name: x if math.isfinite(x) else None for name, x in weights.items()}
        layer, _ = reading.locate(given["head"])
        if question == "row":
            return _numbers(
                reading.row(
                    given["head"],
                    self._token(layer.query_side, given["query"]),
                    given.get("scope", "head"),
                )
            )
        queries, keys = (
            range(self._token(side, first), self._token(side, end - 1) + 1)
            for side, (first, end) in (
                (layer.query_side, given["queries"]),
                (layer.key_side, given["keys"]),
            )
        )
        pool = given["pool"]
        is_pool = type(pool) is int and pool <= 1 << 16
        if not (is_pool and queries and 0 < len(keys) <= _MOST_CELLS * pool):
            raise ValueError(f"a view must have from 1 to {_MOST_CELLS} cells along a side")
        return _numbers(reading.cells(given["head"], queries, keys, pool))

    def _token(self, side: int, place: int) -> int:
        if not (type(place) is int and 0 <= place < len(self.reading.sides[side].labels)):
            raise ValueError(f"there is no token {place!r}")
        return place


def _numbers(weights: Tensor) -> Any:
    return weights.nan_to_num(0).double().round(decimals=7).flatten().tolist()


def new_server(state: ViewerState, port: int) -> tuple[Any, str]:
    """The server, with `run` and `close`, and the page's address."""
    require("hf", "flask", "waitress")
    import waitress

    key = secrets.token_urlsafe(16)
    server = waitress.create_server(
        _application(state, key), host=_HOST, port=port, max_request_body_size=_MOST_BYTES
    )
    return server, f"http://{_HOST}:{server.effective_port}/?key={key}"


def _application(state: ViewerState, key: str) -> Callable[..., Any]:
    from flask import Flask, Response, request

    app, lock = Flask(__name__, static_folder=None), threading.Lock()
    app.config["TRUSTED_HOSTS"] = [_HOST, "localhost"]  # another site's name may point here too

    @app.before_request
    def require_own_page() -> Any:
        has_key = secrets.compare_digest(request.args.get("key", "").encode(), key.encode())
        if has_key and request.origin in (None, f"http://{request.host}"):
            return None
        return Response("Open the address that attnhead view printed.", 403, mimetype="text/plain")

    @app.after_request
    def keep_private(response: Response) -> Response:
        response.headers.update(
            {
                "Cache-Control": "no-store",
                "X-Frame-Options": "DENY",
                "Referrer-Policy": "same-origin",
            }
        )
        return response

    @app.get("/")
    def page() -> str:
        return page_with(state.data)

    @app.post("/<any(read, row, cells, weighed):question>")
    def answer(question: str) -> Any:
        try:
            given = request.get_json()
            with lock:
                if given["number"] != state.number:
                    error = "the text or the heads were changed elsewhere, and are now shown so"
                    return {"error": error, "data": state.data}, 409
                if question == "read":
                    state.change(given["texts"], given["off"])
                    return state.data
                return state.answer(question, given)
        except (
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            MemoryError,
            RuntimeError,
        ) as error:
            return {"error": str(error)}, 400

    return app
