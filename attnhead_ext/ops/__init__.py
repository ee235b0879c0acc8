"""Argument checks, operators and autograd Functions. Private: import from attnhead_ext."""
