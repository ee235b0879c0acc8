"""Caches in which each KV head keeps only the tokens that it needs.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.caches._compress import compress, measured_cut
from attnhead_ext.caches._context import Context
from attnhead_ext.caches._making import KEEP_FIRST, WINDOW, cache
from attnhead_ext.caches._scoring import ScoredContext, score

__all__ = [
    "KEEP_FIRST",
    "WINDOW",
    "Context",
    "ScoredContext",
    "cache",
    "compress",
    "measured_cut",
    "score",
]
