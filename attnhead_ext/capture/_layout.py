"""Where the tokens of one attention call lie: their positions, their examples, and the padding."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhead_ext import spec
from attnhead_ext.capture._inputs import IGNORED
from attnhead_ext.capture._padding import RealTokens, require_no_doubt, shown, shown_in_full
from attnhead_ext.capture._runs import Run
from attnhead_ext.compat import stored
from attnhead_ext.spec import Problem

Kind = Literal["encoder", "decoder", "cross"]


@stored
class TokenSpan(NamedTuple):
    """Tokens that follow one another: a call's queries, or its keys."""

    first: int | Tensor  # the first one's position; a static cache on a GPU keeps it there
    real: Tensor  # bool [batch, tokens]; False for padding
    doubt: Tensor | bool = False  # whether `real` may be wrong

    @property
    def start(self) -> int:
        """`first` as a number, for which the host may have to wait."""
        return int(self.first)

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + self.real.shape[1])

    def certain(self) -> "TokenSpan":
        require_no_doubt(self.doubt)
        return self


class CallArguments(Protocol):
    """What an adapter states about a call. The work is left until somebody asks."""

    @property
    def states_positions(self) -> bool:
        """If not, they are counted in keys, which fails if a cache drops some."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of the batch, the queries and the keys."""

    @property
    def device(self) -> torch.device: ...

    @property
    def first_key(self) -> int:
        """Its position in the sequence, which a sliding cache moves on."""

    @property
    def added_keys(self) -> int:
        """How many of the last keys are no tokens."""

    def problem(self, may_pack: bool = True) -> Problem:
        """With one batch dimension. A packed one has none: the batch's rows are end to end."""

    def used_keys(self) -> int:
        """Fewer than there are, in a static cache. The host may have to wait for this."""

    def first_query(self) -> int | Tensor:
        """The index of its own key, given that this is self-attention."""

    def real_queries(self, first: int | Tensor) -> RealTokens: ...

    def sequence_starts(self) -> Tensor | None:
        """Of packed sequences, as indices of the batch's rows end to end."""


# By layer and depth: a run, the position after its last query, and that query's key.
Ends = dict[tuple[int, int], tuple[Run, int, Tensor]]


class TokenLayout:
    """The user's statement comes first, and then the model's arguments. A mask is read last."""

    def __init__(
        self,
        arguments: CallArguments,
        kind: Kind | None,
        run: Run,
        place: tuple[int, int],
        ends: Ends,
    ) -> None:
        self.batch, self.query_count, self.key_count = arguments.sizes
        self.kind, self.first_key = kind, arguments.first_key
        self.added_keys = arguments.added_keys
        self.is_self_attention = kind != "cross" and self.key_count >= self.query_count
        self.same_queries: TokenLayout | None = None  # for cross-attention: a self-attention's
        self._arguments, self._run, self._place, self._ends = arguments, run, place, ends
        self._queries: TokenSpan | None = None

    @property
    def is_packed(self) -> bool:
        return self._arguments.sequence_starts() is not None

    def used_keys(self) -> int:
        return self._arguments.used_keys()

    def queries(self) -> TokenSpan:
        """Whoever uses its `real` must heed its `doubt`."""
        if self._queries is None:
            found = self._own_queries() if self.is_self_attention else self._cross_queries()
            labels = self._run.decoder_labels
            if labels is not None and self.kind != "encoder" and labels.shape == found.real.shape:
                up_to_last = (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0
                found = found._replace(real=found.real & up_to_last.to(found.real.device))
            self._queries = found
        return self._queries

    def keys(self) -> TokenSpan:
        """Those of earlier calls, and cross-attention's, are real if some query sees them."""
        problem = self._arguments.problem()
        index = torch.arange(self.key_count, device=problem.q.device)
        real = (index >= 0).expand(self.batch, -1)
        doubt: Tensor | bool = False
        stated = None if self.is_self_attention else self._run.stated_padding("encoder")
        if isinstance(stated, Tensor):
            self._require_fitting(stated, self.key_count)
            return TokenSpan(self.first_key, ~stated.to(real.device))
        if stated is None and (mask := problem.dense_mask()) is not None:
            mask = spec.without_expansion(mask)
            seen = shown(mask).any(2).any(1)
            if not self.is_self_attention and (seen != shown_in_full(mask).any(2).any(1)).any():
                raise NotImplementedError(
                    "a bias leaves some of cross-attention's keys almost no weight, so they may or "
                    "may not be padding. Say which are, with heads.padding"
                )
            real = real & seen
        if problem.kv_lengths is not None:
            real = real & (index < problem.kv_lengths[:, None])
        if self.is_self_attention:
            first, own, doubt = self.queries()
            real = real.index_copy(1, index[: self.query_count] + first - self.first_key, own)
        return TokenSpan(self.first_key, real, doubt)

    def examples(self) -> Tensor | None:
        """[batch, queries]: the packed example that each token is of. None if each row is one.

        Padding between examples goes with the one before.
        """
        starts = self._arguments.sequence_starts()
        starts = self._starts_by_positions() if starts is None else starts
        if starts is None:
            return None
        real = self.queries().certain().real
        tokens = torch.arange(real.numel(), device=real.device).view(real.shape)
        sequence = torch.searchsorted(starts.long().contiguous(), tokens, right=True)
        return (torch.searchsorted(sequence[real].unique(), sequence, right=True) - 1).clamp(min=0)

    def _starts_by_positions(self) -> Tensor | None:
        """Where the model's position_ids start again, if its mask hides what came before."""
        rows, count, positions = self.batch, self.query_count, self._run.position_ids
        if positions is None or positions.shape not in ((1, count), (rows, count)):
            return None
        mask, keys = self._arguments.problem().dense_mask(), self.key_count
        if mask is None or keys - self.added_keys != count:
            return None
        sees_previous = shown(
            mask.expand(rows, -1, count, keys)[..., :count].diagonal(-1, 2, 3)
        ).any(1)
        is_first = (positions[:, 1:] == 0) & ~sees_previous
        starts = pad(is_first, (1, 0), value=True).flatten().nonzero()[:, 0]
        return None if len(starts) == rows else starts

    def _own_queries(self) -> TokenSpan:
        index = self._arguments.first_query()
        first, stated = self.first_key + index, self._run.stated_padding(self.kind)
        if not (self._arguments.states_positions or self.is_packed or isinstance(first, Tensor)):
            self._require_whole_cache(first, first + self.query_count)
        if stated is None:
            real, doubt = self._arguments.real_queries(index)
            return TokenSpan(first, real.expand(self.batch, -1), doubt)
        if isinstance(stated, bool):
            return TokenSpan(first, self._all_real())
        self._require_fitting(stated, self.query_count, int(first) + self.query_count)
        return TokenSpan(first, ~stated[:, -self.query_count :].to(self._arguments.device))

    def _require_fitting(self, stated: Tensor, *tokens: int) -> None:
        if len(stated) != self.batch or stated.shape[1] not in tokens:
            raise ValueError(
                f"padding has shape {list(stated.shape)}, but layer {self._place[0]} has "
                f"{self.batch} sequences of {tokens[0]} tokens. Where runs differ, give a function "
                "of the model's arguments. Where layers differ, give a dict by their kinds"
            )

    def _cross_queries(self) -> TokenSpan:
        if self.same_queries is not None:
            return self.same_queries.queries()
        stated, real = self._run.stated_padding("decoder"), self._all_real()
        if isinstance(stated, Tensor) and stated.shape == real.shape:
            real = ~stated.to(real.device)
        return TokenSpan(0, real)

    def _all_real(self) -> Tensor:
        shape = self.batch, self.query_count
        return torch.ones(shape, dtype=torch.bool, device=self._arguments.device)

    def _require_whole_cache(self, start: int, stop: int) -> None:
        """The key of the last call's last query must not have moved."""
        k = self._arguments.problem().k.detach()
        run, end, last_key = self._ends.get(self._place, (None, 0, k))
        if run is not self._run and 0 < start < end and torch.equal(k[:, :, start - 1], last_key):
            raise NotImplementedError(
                f"layer {self._place[0]} drops old keys from its cache, so its tokens' positions "
                "are not known. Only zero ablation can follow that"
            )
        if stop > 0:
            self._ends[self._place] = (self._run, stop, k[:, :, stop - 1].clone())
