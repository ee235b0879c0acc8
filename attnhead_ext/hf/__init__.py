"""The back end for Hugging Face transformers. Only `register` is public.

The other names are for the other packages of attnhead_ext. None of them imports transformers.
"""

from typing import TYPE_CHECKING

from attnhead_ext.hf._families import Block as Block
from attnhead_ext.hf._families import family_of as family_of
from attnhead_ext.hf._families import is_transposed as is_transposed
from attnhead_ext.hf._layer import ATTRIBUTE as ATTRIBUTE
from attnhead_ext.hf._layer import BACKEND as BACKEND
from attnhead_ext.hf._layer import HEAD_COUNTS as HEAD_COUNTS
from attnhead_ext.hf._layer import Hook as Hook
from attnhead_ext.hf._layer import Layer as Layer
from attnhead_ext.hf._layer import find_layers as find_layers
from attnhead_ext.hf._layer import register
from attnhead_ext.hf._transformers_internals import backend_of as backend_of
from attnhead_ext.hf._transformers_internals import set_backend as set_backend

if TYPE_CHECKING:
    from attnhead_ext.hf._call import Call as Call

__all__ = ["register"]
