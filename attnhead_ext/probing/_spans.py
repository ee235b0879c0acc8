"""How much weight each query gives to named sets of keys."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attnhead_ext.capture import AttentionCall
from attnhead_ext.probing._positions import Positions, TokenChooser
from attnhead_ext.spec import HeadStats, arithmetic_dtype

# These name statistics, and the columns of a summary's DataFrame.
_TAKEN = (*HeadStats._fields, "key_max", "layer", "head", "kind")


class SpanMeter:
    def __init__(self, spans: Mapping[str, Positions]) -> None:
        if not isinstance(spans, Mapping) or not all(isinstance(x, str) for x in spans):
            raise TypeError('spans must be a dict by name, such as {"fact": slice(40, 52)}')
        if taken := [name for name in spans if name in _TAKEN]:
            raise ValueError(f"a span cannot be called {taken[0]!r}, which a summary has already")
        self._choosers = {x: TokenChooser(own, "k", f"the span {x!r}") for x, own in spans.items()}

    def __call__(self, call: AttentionCall) -> tuple[Tensor, dict[str, str]]:
        """[batch, queries, heads, spans], and why some spans do not fit this layer's keys.

        They may still fit another's, as in a model with a tower for pictures.
        """
        marks, misfits, real = [], {}, call.layout.queries().real
        for name, choose in self._choosers.items():
            try:
                marks.append(choose(call))
            except ValueError as error:
                marks.append(real.new_zeros(len(real), call.layout.key_count))
                misfits[name] = str(error)
        masses = call.activations.mass_on(torch.stack(marks, 2))
        masses = masses.to(arithmetic_dtype(masses.dtype))
        return masses.where(real[..., None, None], torch.nan), misfits
