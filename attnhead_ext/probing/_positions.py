"""Which tokens a `positions` argument means."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext.capture import KEY_SITES, AttentionCall, Caller, Generation

Positions = Sequence[int] | slice | Tensor | Literal["prompt", "generated"]

_FORMS = 'a list or a slice of integers, a boolean [batch, tokens] tensor, "prompt" or "generated"'


class _Seen(NamedTuple):
    real: Tensor  # bool [batch, tokens], from the first token on
    prompt: int  # how many of them the run started with
    generation: Generation | None = None


class TokenChooser:
    """It keeps the tokens of earlier steps of generation. Indices are those of the prompt."""

    def __init__(self, positions: Positions, site: str, name: str = "positions") -> None:
        """`name` is that of the argument, for errors."""
        self._positions, self._site, self._name = _checked(positions, name), site, name
        self._seen: dict[tuple[Caller, int, int], _Seen] = {}  # by layer and depth too

    def __call__(self, call: AttentionCall) -> Tensor:
        """bool [batch, the site's tokens]"""
        own = call.tokens_at(self._site)
        if not isinstance(self._positions, Tensor):  # indices count real tokens
            own.certain()
            if call.layout.is_packed and not isinstance(self._positions, str):
                raise NotImplementedError("packed examples take positions only as a boolean tensor")
        if self._site in KEY_SITES and not call.layout.is_self_attention:
            return _chosen(self._positions, _Seen(own.real, own.real.shape[1]), self._name)
        chosen = _chosen(self._positions, self._with_queries_of(call), self._name)[:, own.start :]
        return pad(chosen, (0, own.real.shape[1] - chosen.shape[1]))  # a static cache has more keys

    def _with_queries_of(self, call: AttentionCall) -> _Seen:
        queries, place = call.layout.queries(), (call.run.caller, call.layer, call.depth)
        start, seen, generation = queries.start, self._seen.get(place), call.run.generation()
        if start == 0:
            prompt = _length_of_prompt(queries.real.shape[1], generation, seen)
            seen = _Seen(queries.real, prompt, generation)
        elif seen is not None and seen.prompt <= start <= seen.real.shape[1]:
            may_be_chunk = generation is None and queries.real.shape[1] > 1
            if may_be_chunk and _needs_end_of_prompt(self._positions):
                raise _prompt_is_unknown()
            seen = seen._replace(real=torch.cat([seen.real[:, :start], queries.real], 1))
        else:
            raise _prompt_is_unknown()
        self._seen[place] = seen
        return seen


def _length_of_prompt(tokens: int, generation: Generation | None, before: _Seen | None) -> int:
    """In a call that starts at the first token, and has so many."""
    if generation is None:
        return tokens
    if generation.is_in_chunks or (generation.has_drafts and generation.prompt is None):
        raise _prompt_is_unknown()
    if generation.has_drafts and generation.prompt is not None:  # the first of them follow it
        return generation.prompt
    is_later_step = before is not None and before.generation is generation
    return before.prompt if before and is_later_step and not generation.uses_cache else tokens


def _needs_end_of_prompt(positions: Positions) -> bool:
    if isinstance(positions, str):
        return True
    if isinstance(positions, slice):
        positions = [positions.start or 0, positions.stop or 0]
    return not isinstance(positions, Tensor) and any(x < 0 for x in positions)


def _prompt_is_unknown() -> NotImplementedError:
    return NotImplementedError(
        "positions count from an example's first token, so the block must see its whole prompt in "
        "one call: not in chunks, with no cache from before, and in an encoder-decoder no drafts"
    )


def _checked(positions: Any, name: str) -> Positions:
    def index(value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} has a {type(value).__name__}, and must be {_FORMS}")
        return operator.index(value)

    if isinstance(positions, str):
        if positions not in ("prompt", "generated"):
            raise TypeError(f"{name} is the text {positions!r:.40}, and must be {_FORMS}")
        return positions  # type: ignore[return-value]
    if isinstance(positions, Tensor) and positions.dtype == torch.bool and positions.ndim == 2:
        return positions
    if isinstance(positions, slice):
        start, stop = (x if x is None else index(x) for x in (positions.start, positions.stop))
        if (step := 1 if positions.step is None else index(positions.step)) < 1:
            raise ValueError(f"{name} has a step of {step}, and must count upwards")
        return slice(start, stop, step)
    listed = positions.tolist() if hasattr(positions, "tolist") else positions
    return [index(x) for x in (listed if isinstance(listed, Iterable) else [listed])]


def _chosen(positions: Positions, seen: _Seen, name: str) -> Tensor:
    real, prompt, _ = seen
    if isinstance(positions, str):
        is_prompt = torch.arange(real.shape[1], device=real.device) < prompt
        return real & (is_prompt == (positions == "prompt"))
    if isinstance(positions, Tensor):
        rows, tokens = positions.shape
        if tokens != prompt or rows == 0 or len(real) % rows != 0:
            raise ValueError(
                f"{name} has shape {[rows, tokens]}, but the input has {len(real)} sequences "
                f"of {prompt} tokens"
            )
        chosen = positions.to(real.device).repeat_interleave(len(real) // rows, 0)  # for beams
        return pad(chosen, (0, real.shape[1] - prompt))
    index, lengths = real.cumsum(1) - 1, real[:, :prompt].sum(1, keepdim=True)
    if isinstance(positions, slice):
        start, stop = (
            x if x is None or x >= 0 else (lengths + x).clamp(min=0)
            for x in (positions.start or 0, positions.stop)
        )
        chosen = (real & (index >= start)).logical_and((index - start) % positions.step == 0)
        chosen = chosen if stop is None else chosen & (index < stop)
        if not chosen.any():
            raise ValueError(f"{name} is {positions}, which has none of the input's tokens")
        return chosen
    fewest = int(lengths.min())
    if outside := [x for x in positions if not -fewest <= x < fewest]:
        raise ValueError(f"{name} has {outside[0]}, but an example has only {fewest} tokens")
    listed = index.new_tensor(positions)
    return real & (torch.isin(index, listed) | (torch.isin(index - lengths, listed[listed < 0])))
