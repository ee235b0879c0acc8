"""Reads and changes the heads of an attached model: sessions, interventions and their results.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.probing._ablation import Ablation, random_names
from attnhead_ext.probing._gates import Gate, differentiating, gradients, new_gate
from attnhead_ext.probing._importance import Loss, importance
from attnhead_ext.probing._losses import example_losses
from attnhead_ext.probing._measure import measure
from attnhead_ext.probing._plots import plot_edges
from attnhead_ext.probing._positions import Positions, TokenChooser
from attnhead_ext.probing._projections import (
    Use,
    example_for,
    find_projections,
    half_the_digits,
    is_projection,
    is_transposed,
)
from attnhead_ext.probing._recording import Recording
from attnhead_ext.probing._scan import repeated_tokens, scan
from attnhead_ext.probing._session import (
    Change,
    Intervention,
    Session,
    Staged,
    hidden_runs,
    is_being_edited,
    observe,
)
from attnhead_ext.probing._steering import HeadFunction, edit, reweight
from attnhead_ext.probing._tables import (
    HeadTable,
    Scores,
    grid_of,
    head_table,
    import_pandas,
    json_rows,
)

__all__ = [
    "Ablation",
    "Change",
    "Gate",
    "HeadFunction",
    "HeadTable",
    "Intervention",
    "Loss",
    "Positions",
    "Recording",
    "Scores",
    "Session",
    "Staged",
    "TokenChooser",
    "Use",
    "differentiating",
    "edit",
    "example_for",
    "example_losses",
    "find_projections",
    "gradients",
    "grid_of",
    "half_the_digits",
    "head_table",
    "hidden_runs",
    "import_pandas",
    "importance",
    "is_being_edited",
    "is_projection",
    "is_transposed",
    "json_rows",
    "measure",
    "new_gate",
    "observe",
    "plot_edges",
    "random_names",
    "repeated_tokens",
    "reweight",
    "scan",
]
