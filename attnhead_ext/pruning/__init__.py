"""Removing heads, and saving and loading what is left. docs/pruning.md describes the formats.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.pruning._folders import Folder, require_unused
from attnhead_ext.pruning._loading import load
from attnhead_ext.pruning._prune import prune
from attnhead_ext.pruning._restoring import StatingLoad, follow_loading
from attnhead_ext.pruning._saving import save
from attnhead_ext.pruning._weakest import weakest

__all__ = [
    "Folder",
    "StatingLoad",
    "follow_loading",
    "load",
    "prune",
    "require_unused",
    "save",
    "weakest",
]
