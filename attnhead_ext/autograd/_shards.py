"""Running on DTensors. Heads and batch entries are independent, so each rank does its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def on_shards(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Tensor | None],
    heads_dims: Sequence[int | None] | None = None,
) -> Sequence[Tensor]:
    """Calls `function` on this rank's part of the tensors, which may also be plain ones.

    The first tensor is [*batch, heads, rows, columns], and its placements are those of the results.
    The others have the same batch dimensions, or a size of 1 in them. `heads_dims` says where each
    has its heads, if not next after those.
    """
    for tensor in tensors:
        if hasattr(tensor, "device_mesh"):
            return _on_dtensors(function, tensors, heads_dims)
    return function(*tensors)


def _on_dtensors(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Any],
    heads_dims: Sequence[int | None] | None,
) -> Sequence[Tensor]:
    from torch.distributed.tensor import DTensor, Replicate, Shard  # which is slow to import

    lead = tensors[0]
    if not isinstance(lead, DTensor):
        raise TypeError("the first argument is a plain tensor, but another is a DTensor")
    for placement in lead.placements:
        is_split = type(placement) is Shard
        if not (placement.dim < lead.ndim - 2 if is_split else placement.is_replicate()):  # type: ignore[attr-defined]
            raise ValueError(
                f"the first argument has the placement {placement!r}, and must be replicated or "
                "sharded over batch or heads. For sharded tokens there is ring_attention"
            )
    mesh, heads_dims = lead.device_mesh, heads_dims or [lead.ndim - 3] * len(tensors)

    def own_part(tensor: Any, heads_dim: int | None) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        placements, of_gradient = _placements(tensor, heads_dim, lead)
        if placements != tensor.placements:
            tensor = tensor.redistribute(mesh, placements)
        return tensor.to_local(grad_placements=of_gradient)  # type: ignore[no-any-return]

    def whole(local: Tensor) -> Tensor:
        shape = (*lead.shape[:-2], *local.shape[lead.ndim - 2 :])
        order = local.dim_order()
        like = torch.empty_permuted(shape, order, device="meta")
        return DTensor.from_local(
            local, mesh, lead.placements, shape=like.shape, stride=like.stride()
        )

    pairs = zip(tensors, heads_dims, strict=True)
    return [*map(whole, function(*(x if x is None else own_part(x, dim) for x, dim in pairs)))]


def _placements(tensor: Tensor, heads_dim: int | None, lead: Any) -> tuple[tuple[Any, ...], Any]:
    """Where the tensor must lie to go with `lead`, and where its gradient then does."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    placements: list[tuple[Any, Any]] = []
    for placement in lead.placements:
        if placement.is_replicate():
            placements.append((placement, placement))
            continue
        dim = heads_dim if placement.dim == lead.ndim - 3 else placement.dim
        size = lead.shape[placement.dim]
        if dim is None or dim >= tensor.ndim or tensor.shape[dim] == 1 != size:
            placements.append((Replicate(), Partial()))
            continue
        ranks = 1
        for other, count in zip(lead.placements, lead.device_mesh.shape, strict=True):
            ranks *= count if other == placement else 1
        if tensor.shape[dim] != size and tensor.shape[dim] % ranks != 0:
            raise ValueError(
                f"{size} heads share {tensor.shape[dim]} KV heads, which {ranks} ranks do not "
                "divide, so a group would be split. Shard the batch, or repeat the KV heads"
            )
        placements.append((Shard(dim), Shard(dim)))
    own, of_gradient = zip(*placements, strict=True)
    return own, of_gradient
