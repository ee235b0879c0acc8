"""Every public function and method, with its signature as docs/api.md writes it."""

import inspect
import re

import attnhead_ext as ah

_MODULES = {
    "": ah,
    "flash_attn.": ah.flash_attn,
    "distributed.": ah.distributed,
    "hf.": ah.hf,
    "reference.": ah.reference,
}
_CLASSES = {
    "heads.": ah.Heads,
    "recording.": ah.Recording,
    "table.": ah.HeadTable,
    "multihead.": ah.MultiheadAttention,
    "head.": ah.AttentionHead,
    "low_rank.": ah.LowRank,
}


def public():
    found = {
        prefix + name: getattr(x, name) for prefix, x in _MODULES.items() for name in x.__all__
    }
    for prefix, kind in _CLASSES.items():
        found |= {
            prefix + name: x
            for name, x in vars(kind).items()
            if inspect.isfunction(x) and not name.startswith(("_", "extra_repr"))
        }
    results = ("Heads", "HeadTable", "Recording", "Scores")  # which users get, and do not make
    return {x: x if x in results else _written(x, found[x]) for x in found if callable(found[x])}


def _written(name, function):
    given = inspect.signature(function).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in given if x.name != "self"])
    return name + re.sub(r"'", '"', str(bare))
