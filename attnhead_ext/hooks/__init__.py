"""How hooks get at the heads of any model's attention calls.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.hooks import _sites as sites
from attnhead_ext.hooks._call import Call, Queries, sees_itself, shown
from attnhead_ext.hooks._discovery import Discovery, TokenUse, discover
from attnhead_ext.hooks._interceptor import Interceptor, interceptor_of
from attnhead_ext.hooks._layer import Edit, Kind, Layer

__all__ = [
    "Call",
    "Discovery",
    "Edit",
    "Interceptor",
    "Kind",
    "Layer",
    "Queries",
    "TokenUse",
    "discover",
    "interceptor_of",
    "sees_itself",
    "shown",
    "sites",
]
