"""Readers for the pickles of formats 1 and 2, which name our classes by where they then were.

Each such module gets a stand-in. It gives today's class, or one that converts the stored attributes
and then becomes today's.
"""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

from attnhead_ext.compat._stored import FORMAT, KINDS, definition_of, unpickle

State = dict[str, Any]


def _attachment(state: State) -> State:
    if "_parts" in state:  # format 1, whose layers are found again at the first use
        backends = list(zip(state["_parts"], state["_before"], strict=True))
        return {"model": state["model"], "unread_backends": backends, "_layers": state["layers"]}
    renamed = {"tracker": state.pop("boundary"), "handles": state.pop("_handles")}
    return state | renamed | {"has_run_example": state["example"] is not None}


def _layer(state: State) -> State:
    if "is_cross_attention" in state:  # format 1
        kept = {name: state[name] for name in ("built", "heads", "kv_of_head")}
        return kept | {"kind": "cross" if state["is_cross_attention"] else None}
    return state


def _other_method(state: State) -> State:
    return {"interceptor": state["_interceptor"], "name": state["_name"]}


def _recording(state: State) -> State:
    attached = state.pop("_attached")
    if "_steps" in state:
        layers = vars(attached).get("_layers", [None])
        if not all(hasattr(x, "built") for x in layers):
            return {}  # it is among the hooks of a model that is being opened, which are dropped
        state = _recording_of_format_1(state, layers)
    new = definition_of("layer")
    return state | {"_layers": [new(x.kind, x.built, heads) for x, heads in state["_layers"]]}


def _recording_of_format_1(state: State, layers: list[Any]) -> State:
    """It has one depth, no activations and no maxima."""
    tracks = {(index, 0): definition_of("track")() for index in state["_steps"]}
    for (index, _), track in tracks.items():
        for step in state["_steps"][index]:
            track.add(definition_of("step")(**vars(step), activations={}))
    totals = {
        (name, index, (0, 0)): definition_of("totals")(x[0], x[1], x[0] * float("nan"))
        for name, by_layer in state["_totals"].items()
        for index, x in by_layer.items()
    }
    return {name: state[name] for name in ("_patterns", "_targets", "_wanted")} | {
        "_layers": list(zip(layers, state["_heads"], strict=True)),
        "_tracks": tracks,
        "_depths": dict.fromkeys(state["_steps"], 1),
        "_summarised": list(state["_totals"]),
        "_totals": totals,
        "_activations": {},
        "_across": {},
    }


def _functions(*names: str, package: str = "") -> dict[str, str]:
    return {name: f"attnhead_ext{package}:{name}" for name in names}


# By module and name: a kind, or a public name, and maybe what converts the attributes. None stands
# for what was in the hooks of a model that was pickled inside a block, and is dropped.
_NOW: dict[str, dict[str, Any]] = {
    "analysis": {},
    "analysis._ablate": {"Ablation": None},
    "analysis._attachment": {"_Restorer": "restorer"},
    "analysis._caches": {"_KeptTable": "kept table"},
    "analysis._finding": {"Site": "site"},
    "analysis._heads": _functions("Heads", "attach", "load"),
    "analysis._inputs": {"Arguments": "attnhead_ext.capture:Example"},
    "analysis._listener": {"Boundary": "tracker"},
    "analysis._model": {"Attached": ("attachment", _attachment)},
    "analysis._prune": {
        "_EmptyProjection": "empty projection",
        "_require_our_back_end": "back end check",
    },
    "analysis._pruning": {},
    "analysis._pruning.cutting": {
        "EmptyProjection": "empty projection",
        "require_our_back_end": "back end check",
    },
    "analysis._pruning.narrowing": {"_Gather": "gather", "_Scatter": "scatter"},
    "analysis._pruning.records": {"Kept": "kept", "_require_same_pruning": "same pruning check"},
    "analysis._queries": {"Queries": "token span", "QueryFinder": None},
    "analysis._record": {
        "Recording": ("attnhead_ext:Recording", _recording),
        "_Step": None,
        "_Totals": "totals",
    },
    "analysis._tables": _functions("HeadTable", "Scores"),
    "analysis._track": {"Step": "step", "Track": "track"},
    "analysis._viewer": {},
    "analysis._viewer.html": {"Page": "page"},
    "hf._cache": {"HeadCache": ("cache", lambda state: state | {"_pieces": []})},
    "hf._cache_layer": {"CacheLayer": "cache layer"},
    "hf._cache_plan": {"CachePlan": "cache plan"},
    "hf._layer": {"Layer": ("backend layer", _layer), **_functions("register", package=".hf")},
    "hf._models": {"Models": "transformers models"},
    "hf._page_table": {"PageTable": "page table"},
    "hf._pool": {"Pool": "pool", "Tokens": "pages"},
    "hf._transformers_internals": {"_no_shape": "no shape"},
    "hooks": {},
    "hooks._call": {"Queries": "token span"},
    "hooks._discovery": {"TokenUse": "token use"},
    "hooks._interceptor": {
        "Interceptor": "interceptor",
        "_OtherMethod": ("other method", _other_method),
        "_require_own_interceptor": "own interceptor check",
    },
    "hooks._layer": {"Layer": "layer"},
    "nn._tensor_parallel": {
        "_Shard": "shard",
        **_functions("tensor_parallel", package=".distributed"),
    },
    "ops": {},
    "ops._attention": _functions("attention"),
    "ops._merge": _functions("merge_attention"),
    "ops._packed": _functions("attention_packed"),
    "ops._pattern": _functions("attention_pattern"),
    "ops._ring": _functions(
        "ring_attention", "shard_tokens", "gather_tokens", package=".distributed"
    ),
    "ops._sdpa": _functions("scaled_dot_product_attention"),
    "ops._stages": _functions("qk_scores", "masked_softmax", "aggregate_values"),
    "ops._statistics": _functions("HeadStats", "head_stats"),
}


def install_readers() -> None:
    for path, members in _NOW.items():
        module = sys.modules[f"attnhead_ext.{path}"] = ModuleType(f"attnhead_ext.{path}")
        vars(module)["__getattr__"] = partial(_member, members)
    multihead = vars(sys.modules["attnhead_ext.nn._multihead"])  # which is still there
    multihead["_stay_out_of_the_fast_path"] = unpickle("slow path", FORMAT)


def _member(members: dict[str, Any], name: str) -> Any:
    if name not in members:
        raise AttributeError(name)
    if members[name] is None:
        return SimpleNamespace
    place, convert = members[name] if isinstance(members[name], tuple) else (members[name], None)
    found = definition_of(place) if place in KINDS else resolve_name(place)
    return found if convert is None else _converting(found, convert)


def _converting(today: Any, convert: Callable[[State], State]) -> type:
    def set_state(self: Any, state: State) -> None:
        self.__class__, state = today, convert(state)
        self.__setstate__(state) if hasattr(self, "__setstate__") else vars(self).update(state)

    return type(today.__name__, (today,), {"__setstate__": set_state})
