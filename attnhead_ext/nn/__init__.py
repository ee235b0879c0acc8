"""Modules. Private: import from attnhead_ext."""
