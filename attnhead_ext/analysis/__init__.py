"""Seeing, testing and removing the heads of whole models. Private: import from attnhead_ext."""
