"""The page that shows every head on a text or a picture: as a file, from a server, or drawn.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.viewer import _documents as documents
from attnhead_ext.viewer._content import title_of
from attnhead_ext.viewer._html import Page, page_to_send
from attnhead_ext.viewer._pictures import draw
from attnhead_ext.viewer._reading import Reading
from attnhead_ext.viewer._server import ViewerState, new_server

__all__ = [
    "Page",
    "Reading",
    "ViewerState",
    "documents",
    "draw",
    "new_server",
    "page_to_send",
    "title_of",
]
