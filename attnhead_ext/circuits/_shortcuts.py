"""Running a model again without the work that a patch cannot change.

Blocks before the patch are skipped. In a causal model, the tokens before it come from a cache.
Short inputs run in several copies at once, one for each head, since products on few rows are slow.
The model's own `forward` still makes the outputs, so the metric gets what it would have got.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext.capture import (
    Attachment,
    Hook,
    in_place_of_forward,
    is_sharded,
    name_of_cache_argument,
    stack_of,
)
from attnhead_ext.circuits._comparison import Comparison
from attnhead_ext.compat import torch_internals
from attnhead_ext.probing import Staged, hidden_runs, is_being_edited

_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_OTHER_ARGUMENTS = ("attention_mask", "labels", "logits_to_keep", "use_cache")
# The most that one run's copies may have: tokens that run, all tokens, and elements of the outputs.
_MOST_RUNNING, _MOST_TOKENS, _MOST_OUTPUTS = 1024, 16384, 1 << 27

# Their blocks hand one another only the residual stream, and keep only keys and values of earlier
# tokens. One run cannot prove that, so other models get plain runs.
_PLAIN_STACKS = frozenset(
    """
    bert dinov2 distilbert gemma gemma2 gemma3_text gpt2 gpt_neox gpt_oss llama mistral mixtral olmo
    phi3 qwen2 qwen3 roberta vit xlm-roberta
    """.split()  # noqa: SIM905
)

Forward = Callable[..., Any]


class Rerunner:
    """Call `first_run`, and maybe `shorten`, before `run`."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._arguments = comparison, comparison.arguments
        self._attached, self._model = comparison.attached, comparison.attached.model
        self._blocks = _skippable_blocks(self._attached)
        self.most_copies, self._first_token = 1, 0
        self._noted: dict[nn.Module, Any] = {}  # each block's input; the others' outputs
        self._rooms: dict[nn.Module, Tensor] = {}  # for those outputs, in each run
        self._returns_tuples = False
        self._prefix: Any = None

    @property
    def knows_the_model(self) -> bool:
        """Then layers run once each, in their order."""
        return bool(self._blocks)

    def first_run(self, *hooks: Hook | Staged) -> None:
        with ExitStack() as stack:
            for module in [*self._blocks, *self._last_parts()]:
                stack.enter_context(in_place_of_forward(module, partial(self._noting, module)))
            self.outputs = self._comparison.run(*hooks)
        outputs = self.outputs  # a skipped block would leave its hidden states or patterns out
        if not (isinstance(outputs, Mapping) and all(map(torch.is_tensor, outputs.values()))):
            self._blocks = []

    def shorten(self, batch: int, tokens: int, first_changed: int) -> None:
        """Afterwards, `outputs` are rounded as those of `run` will be."""
        if not self._blocks or is_being_edited(self._attached):
            return
        self._first_token = min(first_changed, tokens - 1) if self._takes_a_cache() else 0
        if all(x.shape[:1] == (batch,) for x in self.outputs.values()):  # a loss would be of all
            running, size = tokens - self._first_token, sum(map(torch.numel, self.outputs.values()))
            most = min(_MOST_RUNNING // running, _MOST_TOKENS // tokens) // batch
            self.most_copies = max(1, min(most, _MOST_OUTPUTS // size))
        self._batch, self._tokens = batch, tokens
        # Changed code may count on the input's shape, so see that the outputs stay.
        with suppress(RuntimeError, IndexError, ValueError):
            self._fill_prefix()
            found = self.run(0, min(2, self.most_copies))[-1]
            if _are_close(found, self.outputs):
                self.outputs = found
                return
        self.most_copies, self._first_token = 1, 0

    def run(self, first_layer: int, copies: int, *hooks: Hook | Staged) -> list[Any]:
        """The outputs for each copy of the batch."""
        arguments = self._arguments
        if copies > 1:
            named = {name: self._repeated(name, x, copies) for name, x in arguments.named.items()}
            arguments = arguments._replace(named=named)
        with ExitStack() as stack:
            for module, forward in self._replacements(first_layer, copies, arguments.named):
                stack.enter_context(in_place_of_forward(module, forward))
            with hidden_runs(self._attached, *hooks):
                outputs = arguments.given_to(self._model)
        if copies == 1:
            return [outputs]
        parts = zip(*(x.chunk(copies) for x in outputs.values()), strict=True)
        return [type(outputs)(**dict(zip(outputs, part, strict=True))) for part in parts]

    def _last_parts(self) -> list[nn.Module]:
        """The base model, and the projection to the vocabulary if there is one."""
        if not self._blocks:
            return []
        head = self._model.get_output_embeddings()
        return [self._model.base_model, *([] if head is None else [head])]

    def _noting(self, module: nn.Module, forward: Forward, *given: Any, **options: Any) -> Any:
        result = forward(*given, **options)
        if module in self._blocks:
            self._noted[module], self._returns_tuples = given[0], isinstance(result, tuple)
        else:
            self._noted[module] = result if isinstance(result, Tensor) else result[0]
        return result

    def _takes_a_cache(self) -> bool:
        named = {name: x for name, x in self._arguments.named.items() if x is not None}
        return (
            self._attached.kinds == {"decoder"}
            and named.keys() <= {*_BY_TOKEN, *_OTHER_ARGUMENTS}
            and ("attention_mask" not in named or named["attention_mask"].ndim == 2)
        )

    def _fill_prefix(self) -> None:
        if self._first_token:
            from transformers import DynamicCache

            # With no configuration, even sliding layers keep every token.
            self._prefix, base = DynamicCache(), self._model.base_model
            with hidden_runs(self._attached):
                base(**self._piece(self._arguments.named, slice(self._first_token), self._prefix))

    def _piece(self, named: Mapping[str, Any], tokens: slice, cache: Any) -> dict[str, Any]:
        """The base model's arguments for these tokens."""
        own = {name: named[name][:, tokens] for name in _BY_TOKEN if named.get(name) is not None}
        if (mask := named.get("attention_mask")) is not None:
            own["attention_mask"] = mask[:, : tokens.stop]
        return own | {name_of_cache_argument(self._model): cache, "use_cache": True}

    def _repeated(self, name: str, x: Any, copies: int) -> Any:
        has_rows = isinstance(x, Tensor) and x.shape[:1] == (self._batch,)
        return torch.cat([x] * copies) if has_rows and name != "logits_to_keep" else x

    def _after_the_prefix(self, module: nn.Module, rest: Tensor) -> Tensor:
        """Its output for all tokens. New memory for each run's logits would take a tenth of the
        time, so the last run's serves again, unless the metric has kept it."""
        usual, copies = self._noted[module], len(rest) // self._batch
        room = self._rooms.get(module)
        if room is None or len(room) < copies or torch_internals.shares_memory(room):
            room = self._rooms[module] = rest.new_empty(copies, *usual.shape)
        room[:copies, :, : self._first_token] = usual[:, : self._first_token]
        room[:copies, :, self._first_token :] = rest.unflatten(0, (copies, -1))
        return room[:copies].flatten(0, 1)

    def _replacements(
        self, first_layer: int, copies: int, named: Mapping[str, Any]
    ) -> Iterator[tuple[nn.Module, Forward]]:
        first = self._first_token

        def skip(_: Forward, hidden: Tensor, *__: Any, **___: Any) -> Any:
            return (hidden,) if self._returns_tuples else hidden

        def resume(forward: Forward, _: Tensor, *others: Any, **options: Any) -> Any:
            hidden = self._noted[self._blocks[first_layer]][:, first:]
            return forward(torch.cat([hidden] * copies), *others, **options)

        def of_base(forward: Forward, *_: Any, **__: Any) -> Any:
            cache: Any = copy.copy(self._prefix)
            cache.layers = [*map(copy.copy, cache.layers)]  # they never write in place
            cache.batch_select_indices(torch.arange(self._batch).repeat(copies))
            outputs = forward(**self._piece(named, slice(first, None), cache))
            hidden = self._after_the_prefix(self._model.base_model, outputs.last_hidden_state)
            return type(outputs)(last_hidden_state=hidden)

        def of_head(forward: Forward, hidden: Tensor) -> Any:
            if hidden.shape[1] != self._tokens:  # as with logits_to_keep
                return forward(hidden)
            return self._after_the_prefix(
                self._last_parts()[1], forward(hidden[:, first:].contiguous())
            )

        if self._blocks:
            yield from ((block, skip) for block in self._blocks[:first_layer])
            yield self._blocks[first_layer], resume
        if first:
            yield from zip(self._last_parts(), (of_base, of_head), strict=False)


def _skippable_blocks(attached: Attachment) -> list[nn.Module]:
    model, stack = attached.model, stack_of(attached.model, attached.sites)
    is_known = model in attached.models.parts and attached.family in _PLAIN_STACKS
    if not is_known or stack is None or is_sharded(model) or _runs_users_code(model):
        return []
    blocks = [*model.get_submodule(stack[0]).children()]
    return blocks if len(blocks) == len(attached.models.layers) == len(attached.sites) else []


def _runs_users_code(model: nn.Module) -> bool:
    """That may keep state for the metric, or act on one position, and so must see whole runs."""
    forwards = (module.forward for module in model.modules())
    libraries = {
        (getattr(getattr(x, "func", x), "__module__", None) or "").partition(".")[0]
        for x in (*torch_internals.forward_hooks(model), *forwards)
    }
    return not libraries <= {"attnhead_ext", "torch", "transformers", "accelerate"}


def _are_close(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    return found.keys() == expected.keys() and all(
        (found[name] - x).abs().max() <= torch.finfo(x.dtype).eps ** 0.5 * x.abs().max()
        for name, x in expected.items()
    )
