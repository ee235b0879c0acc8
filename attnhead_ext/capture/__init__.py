"""Finds where any model attends, and hands each call over as an AttentionCall.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.capture import _records as records
from attnhead_ext.capture._attachment import Attachment
from attnhead_ext.capture._call import (
    INPUT_SITES,
    KEY_SITES,
    LAST_STAGE,
    STAGE_OF,
    Activations,
    AttentionCall,
    checked_site,
)
from attnhead_ext.capture._inputs import IGNORED, Arguments, Example, Inputs, Interface
from attnhead_ext.capture._layer import (
    ATTRIBUTE,
    Edit,
    Layer,
    Names,
    Site,
    by_layer,
    locate,
    names_of,
    parse_name,
)
from attnhead_ext.capture._layout import Kind, TokenLayout, TokenSpan
from attnhead_ext.capture._methods import StatingMethod, in_place_of_forward
from attnhead_ext.capture._padding import require_no_doubt, shown
from attnhead_ext.capture._reweighting import Reweighting
from attnhead_ext.capture._runs import (
    Caller,
    Generation,
    Padding,
    Run,
    hidden,
    in_this_thread,
    is_heard,
    is_users,
)
from attnhead_ext.capture._shards import DataParallelRanks, is_data_parallel, is_sharded
from attnhead_ext.capture._stack import stack_of
from attnhead_ext.capture._state import evaluating, preserved
from attnhead_ext.capture._text import UNLIMITED, TextModel, most_tokens, own_tokenizer, text_model
from attnhead_ext.capture._torch.redirection import uncompiled
from attnhead_ext.capture._tracker import Hook
from attnhead_ext.capture._transformers.arguments import (
    BackendArguments,
    CachedTokens,
    usual_visible,
)
from attnhead_ext.capture._transformers.generation import OwnCache, current_generation
from attnhead_ext.capture._transformers.interface import (
    are_placeholders,
    could_be_on_hub,
    interface_of,
    name_of_cache_argument,
    placeholder_ids,
    predicts_next_token,
)
from attnhead_ext.capture._transformers.layers import (
    BACKEND,
    HEAD_COUNTS,
    BackendLayer,
    built_kv_heads,
    find_layers,
    register,
)
from attnhead_ext.capture._transformers.mask import Visible
from attnhead_ext.capture._transformers.models import TransformersModels
from attnhead_ext.capture._transformers.untold import has_latent_keys

__all__ = [
    "ATTRIBUTE",
    "BACKEND",
    "HEAD_COUNTS",
    "IGNORED",
    "INPUT_SITES",
    "KEY_SITES",
    "LAST_STAGE",
    "STAGE_OF",
    "UNLIMITED",
    "Activations",
    "Arguments",
    "Attachment",
    "AttentionCall",
    "BackendArguments",
    "BackendLayer",
    "CachedTokens",
    "Caller",
    "DataParallelRanks",
    "Edit",
    "Example",
    "Generation",
    "Hook",
    "Inputs",
    "Interface",
    "Kind",
    "Layer",
    "Names",
    "OwnCache",
    "Padding",
    "Reweighting",
    "Run",
    "Site",
    "StatingMethod",
    "TextModel",
    "TokenLayout",
    "TokenSpan",
    "TransformersModels",
    "Visible",
    "are_placeholders",
    "built_kv_heads",
    "by_layer",
    "checked_site",
    "could_be_on_hub",
    "current_generation",
    "evaluating",
    "find_layers",
    "has_latent_keys",
    "hidden",
    "in_place_of_forward",
    "in_this_thread",
    "interface_of",
    "is_data_parallel",
    "is_heard",
    "is_sharded",
    "is_users",
    "locate",
    "most_tokens",
    "name_of_cache_argument",
    "names_of",
    "own_tokenizer",
    "parse_name",
    "placeholder_ids",
    "predicts_next_token",
    "preserved",
    "records",
    "register",
    "require_no_doubt",
    "shown",
    "stack_of",
    "text_model",
    "uncompiled",
    "usual_visible",
]
