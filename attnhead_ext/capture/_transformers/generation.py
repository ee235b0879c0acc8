"""What a call of a transformers model's `generate` was asked to do, from its arguments."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnhead_ext.capture._methods import StatingMethod
from attnhead_ext.capture._runs import Generation, this_thread

_MAKE_DRAFTS = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")


class OwnCache:
    """A base of our caches."""

    def require_continued_by(self, generation: Generation) -> None:
        raise NotImplementedError

    def options_for(self, generation: Generation, options: dict[str, Any]) -> dict[str, Any]:
        """Those that `generate` is to get in the place of these."""
        raise NotImplementedError

    def expect(self, module: nn.Module, ids: Tensor) -> None:
        """The tokens whose keys it is about to get, from this module or one inside it."""
        raise NotImplementedError

    def held_latents(self, layer: int) -> Tensor | None:
        """bool [batch, tokens seen], if that layer has dropped some. The caller must hide those."""
        raise NotImplementedError


def current_generation() -> Generation | None:
    return this_thread.generation


def tell_own_cache(module: nn.Module, given: tuple[Any, ...], options: dict[str, Any]) -> None:
    """As a module starts. If it gets token ids and one of our caches, that notes them."""
    ids = options.get("input_ids", given[0] if given else None)
    if not (isinstance(ids, Tensor) and ids.ndim == 2):
        return
    if (cache := own_cache_among(options)) is not None:
        cache.expect(module, ids)
    elif not is_dynamo_compiling() and (generation := this_thread.generation) is not None:
        is_its_step = generation.model is module and generation.caller == this_thread.caller
        if is_its_step and generation.own_cache is not None:
            raise NotImplementedError(
                f"{type(module).__name__} has put a cache of its own in the place of ours, as "
                "Phi-3 does past original_max_position_embeddings, where its keys change"
            )


def own_cache_among(named: dict[str, Any]) -> OwnCache | None:
    for value in named.values():
        if isinstance(value, OwnCache):
            return value
    return None


class StatingGenerate(StatingMethod):
    name = "generate"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        generate = self.__wrapped__
        named = inspect.signature(generate).bind_partial(*arguments).arguments | options
        generation = self._generation(named)
        if (cache := own_cache_among(named)) is not None:
            cache.require_continued_by(generation)
            options = cache.options_for(generation, options)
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

        def first(*names: str) -> Tensor | None:
            return next((x for x in map(named.get, names) if getattr(x, "ndim", 0) > 1), None)

        tokens, real = first("inputs_embeds", "input_ids", "inputs"), first("attention_mask")
        tokens = None if model.config.is_encoder_decoder else tokens
        rows, given = (None, None) if tokens is None else tokens.shape[:2]
        prompt = None if given is None else max(given, 0 if real is None else real.shape[1])
        is_guided = option("guidance_scale") not in (None, 1)  # which runs it on another prompt too
        chunk = option("prefill_chunk_size")
        return Generation(
            model,
            this_thread.caller,
            given,
            prompt,
            is_in_chunks=bool(chunk) and (prompt is None or chunk < prompt),
            has_drafts=any(x is not None and x is not False for x in map(option, _MAKE_DRAFTS)),
            uses_cache=option("use_cache") is not False,
            rows=rows,
            ids=tokens if tokens is not None and tokens.ndim == 2 else None,
            real=real,
            own_cache=None if is_guided else own_cache_among(named),
        )
