"""One call, checked: which keys are visible, what is done to a score, and where K and V lie.

Private. The names here are for the other packages of attnhead_ext.
"""

from attnhead_ext.spec._groups import MAX_UNEVEN_HEADS, group_ends, with_even_groups
from attnhead_ext.spec._indexing import select
from attnhead_ext.spec._inputs import (
    arithmetic_dtype,
    checked_input,
    prepare_inputs,
    require_attention_shapes,
    require_grouped_heads,
    require_head_dim,
    shaped_like_inputs,
    with_dimensions,
    with_heads,
)
from attnhead_ext.spec._masks import (
    both_masks,
    checked_mask,
    converted_bias,
    dense_mask,
    without_expansion,
)
from attnhead_ext.spec._options import (
    Window,
    checked_count,
    checked_integers,
    checked_rate,
    checked_scale,
    checked_spans,
)
from attnhead_ext.spec._pages import PAGE_STEP, Pages, checked_pages, read_pages, without_pages
from attnhead_ext.spec._problem import (
    DIFFERENTIABLE_FIELDS,
    Options,
    Problem,
    SequenceOptions,
    describe,
)
from attnhead_ext.spec._require import (
    MAX_HEAD_DIM,
    MAX_LENGTH,
    require_broadcast,
    require_flag,
    require_float,
    require_number,
    require_same_device,
    require_same_size,
    require_shape,
    require_sizes,
    require_tensor,
)
from attnhead_ext.spec._scores import curve_derivatives, to_logits, used_rows
from attnhead_ext.spec._statistics import (
    KEY_STATISTICS,
    STATISTICS,
    HeadStats,
    HeadStatsWithKeyMax,
    map_stats,
    stats_by_name,
    stats_from,
    wanted_statistics,
)
from attnhead_ext.spec._subclasses import causal_limit

__all__ = [
    "DIFFERENTIABLE_FIELDS",
    "KEY_STATISTICS",
    "MAX_HEAD_DIM",
    "MAX_LENGTH",
    "MAX_UNEVEN_HEADS",
    "PAGE_STEP",
    "STATISTICS",
    "HeadStats",
    "HeadStatsWithKeyMax",
    "Options",
    "Pages",
    "Problem",
    "SequenceOptions",
    "Window",
    "arithmetic_dtype",
    "both_masks",
    "causal_limit",
    "checked_count",
    "checked_input",
    "checked_integers",
    "checked_mask",
    "checked_pages",
    "checked_rate",
    "checked_scale",
    "checked_spans",
    "converted_bias",
    "curve_derivatives",
    "dense_mask",
    "describe",
    "group_ends",
    "map_stats",
    "prepare_inputs",
    "read_pages",
    "require_attention_shapes",
    "require_broadcast",
    "require_flag",
    "require_float",
    "require_grouped_heads",
    "require_head_dim",
    "require_number",
    "require_same_device",
    "require_same_size",
    "require_shape",
    "require_sizes",
    "require_tensor",
    "select",
    "shaped_like_inputs",
    "stats_by_name",
    "stats_from",
    "to_logits",
    "used_rows",
    "wanted_statistics",
    "with_dimensions",
    "with_even_groups",
    "with_heads",
    "without_expansion",
    "without_pages",
]
