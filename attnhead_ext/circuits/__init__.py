"""Which heads cause a behaviour, and through what: patching, edges, and circuits in the weights.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.circuits._attribution import Tokens, logit_attribution
from attnhead_ext.circuits._comparison import Metric
from attnhead_ext.circuits._edges import edges
from attnhead_ext.circuits._effects import Into, effects
from attnhead_ext.circuits._weights import circuit, composition, copying

__all__ = [
    "Into",
    "Metric",
    "Tokens",
    "circuit",
    "composition",
    "copying",
    "edges",
    "effects",
    "logit_attribution",
]
