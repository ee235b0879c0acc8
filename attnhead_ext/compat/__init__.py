"""What other releases can change under us: private names of torch and transformers, and pickles.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.compat import _torch_internals as torch_internals
from attnhead_ext.compat import _transformers_internals as transformers_internals
from attnhead_ext.compat._released import install_readers
from attnhead_ext.compat._stored import stored, stored_function, unpickle

__all__ = [
    "install_readers",
    "stored",
    "stored_function",
    "torch_internals",
    "transformers_internals",
    "unpickle",
]
