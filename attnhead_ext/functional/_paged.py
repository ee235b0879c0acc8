"""Attention over a cache that lies in pages."""

from typing import Any

from torch import Tensor

from attnhead_ext import spec
from attnhead_ext.autograd import attend_paged
from attnhead_ext.functional._observer import observed


def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    *,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: spec.Window | None = None,
    keep_first: int = 0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over K and V in pages, which are read in place. There is no gradient.

    Token t is in slot `t % page size` of the page that entry `t // page size` of the table names.
    Entries and slots past the length may hold anything. The last query sits at each head's last
    key. Autocast does not apply, since it would copy the pages.

    Args:
        q: [batch, heads, queries, dim].
        k_pages: [pages, kv heads, page size, dim] where the heads share pages, or [pages, page
            size, dim] where each KV head has its own. The page size is a multiple of 16. The dtype
            is q's, or int8.
        v_pages: the same, with the value dim.
        page_table: integers, [batch, most pages] or [batch, kv heads, most pages].
        kv_lengths: integers, [batch] or [batch, kv heads].
        k_scales: for int8 pages: float32, shaped as they are without the dim. An element is its
            integer times its token's scale.
        v_scales: the same for the values.
    """
    q = spec.checked_input("q", q)
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}, and must be [batch, heads, queries, dim]")
    spec.require_flag("return_lse", return_lse)
    given = spec.Pages(k_pages, v_pages, page_table, kv_lengths, k_scales, v_scales)
    pages = spec.checked_pages(q, given)
    problem = spec.describe(
        q,
        pages.k,
        pages.v,
        None,
        causal=causal,
        scale=scale,
        window=window,
        keep_first=keep_first,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        pages=pages,
    )
    out, lse = attend_paged(problem, return_lse)
    out = observed(problem, out)
    return out if lse is None else (out, lse)
