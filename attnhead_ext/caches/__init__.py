"""Caches in which each KV head keeps only the tokens that it needs.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.caches._compress import compress, score
from attnhead_ext.caches._making import KEEP_FIRST, WINDOW, cache

__all__ = ["KEEP_FIRST", "WINDOW", "cache", "compress", "score"]
