"""Seeing, testing and removing a whole model's heads.

Import `attach` and `load` from attnhead_ext. The other names are private, for the command and for
old pickles.
"""

from attnhead_ext.analysis._heads import attach, load
from attnhead_ext.analysis._inputs import IGNORED
from attnhead_ext.analysis._losses import example_losses, predicts_next_token
from attnhead_ext.analysis._names import parse_name
from attnhead_ext.analysis._pruning.cutting import EmptyProjection, require_our_back_end
from attnhead_ext.analysis._pruning.folders import require_unused
from attnhead_ext.analysis._scan import repeated_tokens
from attnhead_ext.analysis._tables import json_rows
from attnhead_ext.analysis._text import most_tokens, own_tokenizer, text_model
from attnhead_ext.analysis._viewer import documents
from attnhead_ext.analysis._viewer.content import title_of
from attnhead_ext.analysis._viewer.html import page_to_send
from attnhead_ext.analysis._viewer.pictures import draw
from attnhead_ext.analysis._viewer.reading import Reading
from attnhead_ext.analysis._viewer.server import Session, new_server

__all__ = [
    "IGNORED",
    "EmptyProjection",
    "Reading",
    "Session",
    "attach",
    "documents",
    "draw",
    "example_losses",
    "json_rows",
    "load",
    "most_tokens",
    "new_server",
    "own_tokenizer",
    "page_to_send",
    "parse_name",
    "predicts_next_token",
    "repeated_tokens",
    "require_our_back_end",
    "require_unused",
    "text_model",
    "title_of",
]
