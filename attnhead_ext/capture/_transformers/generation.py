"""What a call of a transformers model's `generate` was asked to do, from its arguments."""

import inspect
from typing import Any

from torch import Tensor

from attnhead_ext.capture._methods import StatingMethod
from attnhead_ext.capture._runs import Generation, this_thread

_MAKE_DRAFTS = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")


class OwnCache:
    """A base of our caches."""

    def require_continued_by(self, generation: Generation) -> None:
        raise NotImplementedError


def is_generating() -> bool:
    return this_thread.generation is not None


class StatingGenerate(StatingMethod):
    name = "generate"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        generate = self.__wrapped__
        named = inspect.signature(generate).bind_partial(*arguments).arguments | options
        generation = self._generation(named)
        for cache in (x for x in named.values() if isinstance(x, OwnCache)):
            cache.require_continued_by(generation)
        outer, this_thread.generation = this_thread.generation, generation
        try:
            return generate(*arguments, **options)
        finally:
            this_thread.generation = outer

    def _generation(self, named: dict[str, Any]) -> Generation:
        model: Any = self.module
        configs = (named.get("generation_config"), getattr(model, "generation_config", None))

        def option(name: str) -> Any:
            values = (getattr(x, name, None) for x in configs)
            return named.get(name, next((x for x in values if x is not None), None))

        def length(*names: str) -> int | None:
            tensors = (x for x in map(named.get, names) if isinstance(x, Tensor) and x.ndim > 1)
            return next((x.shape[1] for x in tensors), None)

        given = length("inputs_embeds", "input_ids", "inputs")
        given = None if model.config.is_encoder_decoder else given
        prompt = None if given is None else max(given, length("attention_mask") or 0)
        chunk = option("prefill_chunk_size")
        return Generation(
            model,
            this_thread.caller,
            given,
            prompt,
            is_in_chunks=bool(chunk) and (prompt is None or chunk < prompt),
            has_drafts=any(x is not None and x is not False for x in map(option, _MAKE_DRAFTS)),
            uses_cache=option("use_cache") is not False,
        )
