"""The private names of torch, which any release of it may move.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.compat import _torch_internals as torch_internals

__all__ = ["torch_internals"]
