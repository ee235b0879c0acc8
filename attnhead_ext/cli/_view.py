"""`attnhead view`"""

from typing import Any

from attnhead_ext._extras import require
from attnhead_ext.cli import _session
from attnhead_ext.cli._source import open_source
from attnhead_ext.viewer import ViewerState, new_server


def view(name: str, device: str, port: int, **source: Any) -> None:
    require("hf", "flask", "waitress")
    if not 0 <= port < 1 << 16:
        raise ValueError(f"--port is {port}, and must be from 0 to 65535")
    heads, reader, document = open_source(name, device, "view", **source)
    with _session.status("reading"):
        scores = None if reader.tokenizer is None else heads.scan()
        session = ViewerState(reader, document, scores)
    server, address = new_server(session, port)
    print(f"Open {address}\nCtrl+C stops it.", flush=True)
    server.run()
