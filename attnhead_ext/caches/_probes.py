"""Testing a cut cache on its own context.

A probe is a span that surprised the model as it read the context, such as a name or a number, with
the tokens before it as a cue. It is fed after the context. A token of it is recalled if it was
a surprise then, and is the model's prediction now. Copying is only one use of a context, so we also
measure how far a cut moves the predictions at all of a probe's tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext.caches._context import Context
from attnhead_ext.probing import hidden_runs

PROBES, CUE, SPAN = 32, 6, 4
_SURPRISING = 2.0  # in nats, so the model could not guess the token without the context
_SURE = 0.5  # the chance that the full cache must give a token, or a near tie would count as a loss
_PER_RUN = 16  # probes of each sequence
_LIKELIEST = 32  # tokens whose chances are compared one by one; the others count as one


class Finding(NamedTuple):
    """Of one cut, for each sequence."""

    recall: Tensor  # of the tokens that the full cache recalls, the share that the cut does
    drift: Tensor  # the mean KL divergence from the full cache's predictions, in nats


class _Predictions(NamedTuple):
    """Each [batch, probes, tokens, ...]."""

    best: Tensor
    likeliest: Tensor  # by the full cache
    chances: Tensor  # of those, and of all others together


class Prober:
    def __init__(
        self, context: Context, probes: Tensor, surprise: Tensor, is_probe: Tensor, full: Any
    ) -> None:
        """Both are [batch, probes, tokens]. A short sequence has fewer, as `is_probe` says."""
        self._context, self._probes = context, probes
        self._expected = expected = self._predictions(full, None)
        self._is_probe = is_probe[..., None].expand_as(expected.best)
        is_right = (expected.best == probes[..., 1:]) & (expected.chances[..., 0] >= _SURE)
        self._is_recalled = is_right & (surprise[..., 1:] >= _SURPRISING) & self._is_probe
        self.recalled = self._is_recalled.sum((1, 2))  # by the full cache, of each sequence

    @staticmethod
    def of(context: Context, surprise: Tensor | None, full: Any) -> "Prober | None":
        """None if the model predicts no tokens, or the context has no room for a probe."""
        length = CUE + SPAN
        if surprise is None or context.room < length or context.ids.shape[1] < length:
            return None
        is_whole = (context.real & ~context.is_picture).unfold(1, length, 1).all(2)
        totals = surprise.unfold(1, length, 1)[..., CUE:].sum(2).where(is_whole, -1)
        starts, found, places = [], [], torch.arange(totals.shape[1], device=totals.device)
        for _ in range(min(PROBES, -(-len(places) // SPAN))):
            total, start = totals.max(1, keepdim=True)
            totals = totals.where((places - start).abs() >= SPAN, -1)  # no two spans overlap
            starts.append(start)
            found.append(total >= 0)
        index = torch.cat(starts, 1)[..., None].expand(-1, -1, length)
        probes, own = (x.unfold(1, length, 1).gather(1, index) for x in (context.ids, surprise))
        return Prober(context, probes, own, torch.cat(found, 1), full)

    def finding(self, cache: Any) -> Finding:
        expected, found = self._expected, self._predictions(cache, self._expected.likeliest)
        # Where the full cache recalls nothing, we count how often the cut still agrees with it.
        counted = self._is_recalled.where(self.recalled[:, None, None] > 0, self._is_probe)
        drift = (expected.chances * (expected.chances / found.chances).log()).sum(3)
        return Finding(_mean(found.best == expected.best, counted), _mean(drift, self._is_probe))

    def _predictions(self, cache: Any, likeliest: Tensor | None) -> _Predictions:
        """Each probe is a row of its own, which shares its sequence's pages."""
        context, parts = self._context, []
        for first in range(0, self._probes.shape[1], _PER_RUN):
            own = slice(first, first + _PER_RUN)
            ids, copy = self._probes[:, own, :-1], cache.copy()
            copy.batch_repeat_interleave(ids.shape[1])
            real = pad(context.real.repeat_interleave(ids.shape[1], 0), (0, ids.shape[2]), value=1)
            with hidden_runs(context.attached):
                outputs = context.arguments(ids.flatten(0, 1), real, copy).given_to(
                    context.attached.model
                )
            chances = outputs[0].float().softmax(2).unflatten(0, ids.shape[:2]).to(ids.device)
            del outputs, copy
            count = min(_LIKELIEST, chances.shape[3])
            tokens = chances.topk(count).indices if likeliest is None else likeliest[:, own]
            listed = chances.gather(3, tokens)
            listed = torch.cat([listed, 1 - listed.sum(3, keepdim=True)], 3).clamp(min=1e-6)
            parts.append((chances.argmax(3), tokens, listed))
        return _Predictions(*(torch.cat(x, 1) for x in zip(*parts, strict=True)))


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum((1, 2)) / counted.sum((1, 2))
