"""Removing heads, and saving and loading what is left. docs/pruning.md describes the formats.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.pruning._folders import Folder, require_unused
from attnhead_ext.pruning._loading import load
from attnhead_ext.pruning._prune import prune
from attnhead_ext.pruning._restoring import follow_loading, stop_following_loading
from attnhead_ext.pruning._saving import save
from attnhead_ext.pruning._weakest import weakest

__all__ = [
    "Folder",
    "follow_loading",
    "load",
    "prune",
    "require_unused",
    "save",
    "stop_following_loading",
    "weakest",
]
