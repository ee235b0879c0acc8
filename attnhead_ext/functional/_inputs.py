"""From the arguments of a public function to checked ones."""

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from attnhead_ext import kernels, spec
from attnhead_ext.compat import torch_internals

Inputs = tuple[Tensor, Tensor, Tensor]
Mask = Tensor | spec.SparseMask | None


def checked_inputs(
    names: tuple[str, str, str, str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    match_heads: Callable[[Tensor, Tensor, Tensor], Inputs] | None = None,
    may_group: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Mask]:
    """As a Problem holds them. The last two arguments are for a drop-in's own rules about heads."""
    if (
        not isinstance(mask, spec.SparseMask)
        and not is_dynamo_compiling()
        and not torch_internals.is_any_autocast_on()
        and not torch_internals.is_inside_torch_func()  # the binding is slow to refuse its tensors
        and kernels.are_canonical(Tensor, q, k, v, mask, may_group)
    ):
        return q, k, v, None if mask is None else spec.with_dimensions(mask, 4)
    q_name, k_name, v_name, mask_name = names
    q, k, v = spec.prepare_inputs((q_name, q), (k_name, k), (v_name, v))
    if match_heads is not None:
        q, k, v = match_heads(q, k, v)
    spec.require_attention_shapes((q_name, k_name, v_name), q, k, v)
    if isinstance(mask, spec.SparseMask):
        spec.require_fitting(mask_name, mask, (q_name, q), k.shape[-2])
        return q, k, v, mask
    mask = spec.checked_mask(mask_name, mask, (q_name, q), k.shape[-2], follow_autocast=True)
    return q, k, v, mask


def is_causal_limit(mask: Mask, q: Tensor, k: Tensor, from_start: bool) -> bool:
    """Whether it is a bias object of torch's that `causal` stands for, with no tensor to build."""
    limit = spec.causal_limit(mask)
    return (
        limit is not None
        and all(isinstance(x, Tensor) and x.ndim >= 2 for x in (q, k))
        and (limit.queries, limit.keys) == (q.shape[-2], k.shape[-2])
        and (limit.from_start == from_start or limit.queries == limit.keys)
    )


def describe_call(
    q: Tensor, k: Tensor, v: Tensor | None, mask: Mask, **options: Unpack[spec.Options]
) -> spec.Problem:
    """For functions that take attention's arguments. With no `v`, the values have no dims."""
    if unknown := [name for name in options if name not in spec.Options.__annotations__]:
        raise TypeError(f"{', '.join(unknown)} is no option of {_subject(v)}")
    if (
        mask is not None
        and options.get("kv_lengths") is None
        and is_causal_limit(mask, q, k, False)
    ):
        spec.require_flag("causal", options.get("causal", False))
        mask, options["causal"] = None, True
    names = ("q", "k", "k" if v is None else "v", "mask")
    q, k, values, mask = checked_inputs(names, q, k, k if v is None else v, mask)
    return spec.describe(q, k, k[..., :0] if v is None else values, mask, **options)


def _subject(v: Tensor | None) -> str:
    return "the pattern" if v is None else "attention"
