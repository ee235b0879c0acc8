"""The back end for Hugging Face transformers. Only `register` is public.

The other names are for the other packages of attnhead_ext. None of them imports transformers.
"""

from attnhead_ext.hf._block import Block as Block
from attnhead_ext.hf._block import is_transposed as is_transposed
from attnhead_ext.hf._cache_plan import CachePlan as CachePlan
from attnhead_ext.hf._cache_plan import name_of_cache_argument as name_of_cache_argument
from attnhead_ext.hf._cache_plan import new_cache as new_cache
from attnhead_ext.hf._cache_plan import new_dense_cache as new_dense_cache
from attnhead_ext.hf._families import block_modules as block_modules
from attnhead_ext.hf._families import can_be_cut as can_be_cut
from attnhead_ext.hf._families import family_of as family_of
from attnhead_ext.hf._layer import ATTRIBUTE as ATTRIBUTE
from attnhead_ext.hf._layer import BACKEND as BACKEND
from attnhead_ext.hf._layer import HEAD_COUNTS as HEAD_COUNTS
from attnhead_ext.hf._layer import Layer as Layer
from attnhead_ext.hf._layer import built_kv_heads as built_kv_heads
from attnhead_ext.hf._layer import find_layers as find_layers
from attnhead_ext.hf._layer import register
from attnhead_ext.hf._models import Models as Models
from attnhead_ext.hf._models import could_be_on_hub as could_be_on_hub
from attnhead_ext.hf._models import is_transformers_model as is_transformers_model
from attnhead_ext.hf._transformers_internals import backend_of as backend_of
from attnhead_ext.hf._transformers_internals import expect_missing_weights as expect_missing_weights
from attnhead_ext.hf._transformers_internals import file_of_model as file_of_model
from attnhead_ext.hf._transformers_internals import (
    is_prefilling_in_chunks as is_prefilling_in_chunks,
)
from attnhead_ext.hf._transformers_internals import name_in_checkpoints as name_in_checkpoints
from attnhead_ext.hf._transformers_internals import (
    size_static_caches_lazily as size_static_caches_lazily,
)

__all__ = ["register"]
