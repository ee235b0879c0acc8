"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from attnhead_ext import autograd, spec
from attnhead_ext.capture._layer import ATTRIBUTE
from attnhead_ext.capture._transformers import arguments
from attnhead_ext.capture._transformers.arguments import BackendArguments, CachedTokens
from attnhead_ext.capture._transformers.layers import BackendLayer, known_callers
from attnhead_ext.compat import torch_internals, transformers_internals

_COLLECTOR = transformers_internals.output_collector()


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor | CachedTokens,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,  # whatever the model hands down
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, [batch, queries, heads, dim], and the patterns if they are wanted."""
    layer: BackendLayer | None = getattr(module, ATTRIBUTE, None)
    if layer is None and not is_dynamo_compiling():
        known_callers.add(module)
    shows_patterns = options.get("output_attentions") or _patterns_are_collected()
    if not (is_dynamo_compiling() or shows_patterns or dropout) and _is_left_alone(layer):
        out = _usual_inference(layer, query, key, value, attention_mask, scaling, options)
        if out is not None:
            return out, None
    others = (attention_mask, dropout, scaling, None if layer is None else layer.kv_of_head)
    if isinstance(key, CachedTokens):
        return _with_our_cache(module, layer, query, key, others, options, shows_patterns)  # type: ignore[no-any-return]
    if layer is not None and layer.is_pruned and not layer.heads:
        return _of_no_heads(query, value, key.shape[-2], shows_patterns)
    call = arguments.checked(module, query, key, value, *others, **options)
    if layer is None:
        return _run(call, shows_patterns)
    if layer.is_full_width and not shows_patterns and _only_decodes(layer, module, query):
        # Copying the cache of the heads that are left would take longer than reading it all.
        return layer.at_full_width(spec.select(_run(call, False)[0], 2, layer.heads), 2), None
    call = call.with_only_heads(layer.heads) if layer.is_full_width else call
    return _edited(layer, module, call, *_run(call, shows_patterns))


def _is_left_alone(layer: BackendLayer | None) -> bool:
    """Whether the model is to get the kernel's output as it is, now and in any recomputation."""
    if layer is None:
        return True
    return not (layer.hooks or layer.is_full_width) and autograd.enclosing_checkpoints() is None


def _usual_inference(
    layer: BackendLayer | None,
    query: Tensor,
    key: Tensor | CachedTokens,
    value: Tensor,
    attention_mask: Tensor | None,
    scale: float | None,
    options: dict[str, Any],
) -> Tensor | None:
    """In generation a GPU waits for every line here, so the binding checks the tensors itself.

    None for any other call, and then nothing has changed.
    """
    if isinstance(key, CachedTokens):
        return None if layer is None else key.step(layer, query, attention_mask, scale, options)
    visible = arguments.usual_visible(attention_mask, key.shape[-2], query, options)
    if visible is None or visible.window or (layer and (layer.kv_of_head or not layer.heads)):
        return None
    given = (query, key, value, visible.mask, visible.causal, scale)
    return autograd.attend_at_once(*given, tokens_first=True)


def _only_decodes(layer: BackendLayer, module: nn.Module, query: Tensor) -> bool:
    may_train = module.training or torch.is_grad_enabled()
    return not (may_train or layer.hooks) and query.shape[2] == 1


@torch_internals.not_compiled
def _with_our_cache(
    module: nn.Module,
    layer: BackendLayer | None,
    query: Tensor,
    new: CachedTokens,
    others: tuple[Any, Any, Any, Any],
    options: dict[str, Any],
    shows_patterns: bool,
) -> tuple[Tensor, Tensor | None]:
    heads = tuple(range(query.shape[1])) if layer is None else layer.heads
    key, value, earlier = new.unpacked(heads)
    if not heads:
        new.finish()
        return _of_no_heads(query, value, earlier + key.shape[-2], shows_patterns)
    call = arguments.checked(module, query, key, value, *others, earlier, **options)
    if layer is not None and layer.is_full_width:
        call = call.with_only_heads(layer.heads)
    is_watched = shows_patterns or (layer is not None and len(layer.hooks) > 0)
    out, call = new.attend(call, is_watched)
    patterns = autograd.chosen_pattern(call.problem(), None).detach() if shows_patterns else None
    if layer is not None:
        out, patterns = _edited(layer, module, call, out, patterns)
    new.finish()
    return out, patterns


def _edited(
    layer: BackendLayer,
    module: nn.Module,
    call: BackendArguments,
    out: Tensor,
    patterns: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    edited = layer.edited(call, out, module)
    if patterns is not None and edited.has_other_weights:
        patterns = edited.patterns_of(range(out.shape[2]))
    return layer.at_full_width(edited.out, 2) if layer.is_full_width else edited.out, patterns


def _of_no_heads(
    query: Tensor, value: Tensor, keys: int, shows_patterns: bool
) -> tuple[Tensor, Tensor | None]:
    """The model still hands over heads of zeros: one, or all at full width."""
    batch, heads, queries, _ = query.shape
    patterns = query.new_zeros(batch, 0, queries, keys) if shows_patterns else None
    return query.new_zeros(batch, queries, heads, value.shape[-1]), patterns


def _run(call: BackendArguments, shows_patterns: bool) -> tuple[Tensor, Tensor | None]:
    if shows_patterns:
        out, patterns = autograd.attend_densely(call.problem(may_pack=False))
        return out.transpose(1, 2).contiguous(), patterns
    problem = call.with_only_chosen_keys().problem_in_place()
    out, _ = autograd.attend(autograd.with_usable_groups(problem), needs_lse=False)
    if out.ndim == 3:
        return out.transpose(0, 1).unflatten(0, (len(call.q), call.q.shape[2])), None
    return out.transpose(1, 2), None


def _patterns_are_collected() -> bool:
    """Some models do not pass `output_attentions` on, and it may come from their configuration."""
    collected = _COLLECTOR.get()
    return bool(collected) and any(name.endswith("attentions") for name in collected)
