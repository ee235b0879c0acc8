"""Matrices kept as two thin factors, as a head's circuits are."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class LowRank:
    """The matrices `left @ right`. Only `full` builds them."""

    left: Tensor  # [..., rows, rank]
    right: Tensor  # [..., rank, columns]
    note: str = ""  # says what is approximate

    @property
    def shape(self) -> torch.Size:
        batch = torch.broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])
        return torch.Size((*batch, self.left.shape[-2], self.right.shape[-1]))

    @property
    def mT(self) -> "LowRank":
        return LowRank(self.right.mT, self.left.mT, self.note)

    def full(self) -> Tensor:
        return self.left @ self.right

    def norm(self) -> Tensor:
        """The Frobenius norm."""
        norm: Tensor = torch.linalg.matrix_norm(self._core())
        return norm

    def singular_values(self) -> Tensor:
        """The `rank` largest. The others are zero."""
        values: Tensor = torch.linalg.svdvals(self._core())
        return values

    def eigenvalues(self) -> Tensor:
        """`rank` complex numbers, for square matrices. The others are zero."""
        values: Tensor = torch.linalg.eigvals(_widened(self.right) @ _widened(self.left))
        return values

    def __matmul__(self, other: "LowRank | Tensor") -> "LowRank":
        if isinstance(other, LowRank):
            return LowRank(self.left @ (self.right @ other.left), other.right)
        return LowRank(self.left, self.right @ _matrix(other))

    def __rmatmul__(self, other: Tensor) -> "LowRank":
        return LowRank(_matrix(other) @ self.left, self.right)

    def __getitem__(self, index: Any) -> "LowRank":
        """Indexes the batch dimensions."""
        index = (*(index if isinstance(index, tuple) else [index]), slice(None), slice(None))
        batch = self.shape[:-2]
        left, right = (x.expand(*batch, -1, -1)[index] for x in (self.left, self.right))
        return LowRank(left, right, self.note)

    def __repr__(self) -> str:
        return f"LowRank(shape={list(self.shape)}, rank={self.left.shape[-1]}) {self.note}".strip()

    def _core(self) -> Tensor:
        """[..., rank, rank], with the same singular values."""
        left, right = (torch.linalg.qr(_widened(x)).R for x in (self.left, self.right.mT))
        core: Tensor = left @ right.mT
        return core


def _matrix(factor: Tensor) -> Tensor:
    if factor.ndim < 2:
        raise ValueError(f"the other factor has shape {list(factor.shape)}, and must be a matrix")
    return factor


def _widened(factor: Tensor) -> Tensor:
    return factor.to(torch.promote_types(factor.dtype, torch.float32))
