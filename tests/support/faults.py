"""Planting a fault in PTX."""

import re


def each_change(ptx, pattern, replacement=""):
    """The PTX with one match replaced, for each match."""
    found = list(re.finditer(pattern, ptx))
    assert found, f"the PTX has no {pattern}"
    return [
        ptx[: match.start()] + match.expand(replacement) + ptx[match.end() :] for match in found
    ]
