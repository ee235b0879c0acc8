"""K and V in pages: checking them, and reading them out as dense tensors."""

import torch
from torch import Tensor

from attnhead_ext.spec._inputs import require_head_dim
from attnhead_ext.spec._options import checked_integers
from attnhead_ext.spec._problem import Pages, Problem
from attnhead_ext.spec._require import (
    MAX_LENGTH,
    require_same_device,
    require_same_size,
    require_shape,
)
from attnhead_ext.spec._subclasses import value_of

PAGE_STEP = 16  # a page holds a multiple of this many tokens, as in csrc/common/params.h


def checked_pages(q: Tensor, given: Pages, step: int = PAGE_STEP) -> Pages:
    """From the arguments of `attention_paged`, in either layout.

    A page holds a multiple of `step` tokens, which may be 1 where each sequence has one page.
    """
    k, k_scales = _checked_pool("k", given.k, given.k_scales, q, step)
    v, v_scales = _checked_pool("v", given.v, given.v_scales, q, step)
    if v.dtype != k.dtype:
        raise TypeError(f"v_pages has dtype {v.dtype}, but k_pages has {k.dtype}")
    require_shape("v_pages", v, "the pages of k_pages", (*k.shape[:-1], v.shape[-1]))
    require_same_size("dims", "k_pages", k.shape[-1], "q", q.shape[-1])

    table = checked_integers("page_table", given.page_table, q)
    lengths = checked_integers("kv_lengths", given.kv_lengths, q)
    are_shared = k.ndim == 4
    rows = "batch" if are_shared else "batch, kv heads"
    if table.ndim != (2 if are_shared else 3) or table.shape[0] != q.shape[0]:
        raise ValueError(
            f"page_table has shape {list(table.shape)}. With {k.ndim}-D pages it must be "
            f"[{rows}, most pages], and q's batch is {q.shape[0]}"
        )
    require_shape("kv_lengths", lengths, f"[{rows}]", table.shape[:-1])
    name, kv_heads = ("k_pages", k.shape[1]) if are_shared else ("page_table", table.shape[1])
    if kv_heads == 0 or q.shape[1] % kv_heads != 0:
        raise ValueError(f"{name} has {kv_heads} KV heads, which does not divide q's {q.shape[1]}")
    if not torch.compiler.is_compiling() and table.shape[-1] * k.shape[-2] > MAX_LENGTH:
        raise ValueError(f"a row of page_table covers more than the limit of {MAX_LENGTH} tokens")
    if are_shared:
        return Pages(k, v, table[:, None], lengths[:, None], k_scales, v_scales)
    k_scales, v_scales = (x if x is None else x[:, None] for x in (k_scales, v_scales))
    return Pages(k[:, None], v[:, None], table, lengths, k_scales, v_scales)


def _checked_pool(
    letter: str, pages: Tensor, scales: Tensor | None, q: Tensor, step: int
) -> tuple[Tensor, Tensor | None]:
    name, scales_name = f"{letter}_pages", f"{letter}_scales"
    pages = value_of(name, pages)
    require_same_device((name, pages), ("q", q))
    if pages.ndim not in (3, 4):
        raise ValueError(
            f"{name} has shape {list(pages.shape)}, and must be [pages, kv heads, page size, dim] "
            "or [pages, page size, dim]"
        )
    if (size := pages.shape[-2]) == 0 or size % step != 0:
        raise ValueError(f"{name} has {size} tokens a page, and needs a multiple of {step}")
    require_head_dim(name, pages.shape[-1])
    if pages.dtype not in (q.dtype, torch.int8):
        raise TypeError(f"{name} has dtype {pages.dtype}, and must have q's {q.dtype}, or int8")
    if (scales is None) == (pages.dtype == torch.int8):
        raise ValueError(f"{name} has dtype {pages.dtype}, and {scales_name} goes with int8 pages")
    if scales is not None:
        scales = value_of(scales_name, scales)
        require_same_device((scales_name, scales), ("q", q))
        require_shape(scales_name, scales, "a scale for each token", pages.shape[:-1])
        if scales.dtype != torch.float32:
            raise TypeError(f"{scales_name} has dtype {scales.dtype}, and must be float32")
    return pages, scales


def read_pages(pages: Tensor, scales: Tensor | None, table: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy as [batch, kv heads, most pages * page size, dim], from the forms of a Problem."""
    if len(pages) == 0:
        pages, scales = pages.new_zeros(1, *pages.shape[1:]), None
    heads = torch.arange(pages.shape[1], device=pages.device)[:, None]
    numbers = table.clamp(0, len(pages) - 1)  # entries past a length may hold anything
    tokens = pages[numbers, heads]
    if scales is not None:
        tokens = tokens * scales[numbers, heads][..., None]
    return tokens.flatten(2, 3).to(dtype)


def without_pages(problem: Problem) -> Problem:
    """The same call on a dense copy, where all KV heads have one length."""
    table, lengths, dtype = problem.page_table, problem.kv_lengths, problem.q.dtype
    assert table is not None
    assert lengths is not None
    if lengths.shape[1] > 1:
        raise NotImplementedError(
            "the KV heads of this paged call have lengths of their own, and so no common positions "
            "for its tokens. Only zero ablation can follow that"
        )
    return problem._replace(
        k=read_pages(problem.k, problem.k_scales, table, dtype),
        v=read_pages(problem.v, problem.v_scales, table, dtype),
        kv_lengths=lengths[:, 0],
        page_table=None,
        k_scales=None,
        v_scales=None,
    )
