"""The derivatives of attention that no fused kernel has, in quadratic memory.

With x = (q, k, v, mask, sinks), f(x) = (out, lse) and a direction u in x:

- `jvp` is the Jacobian-vector product J u of f.
- `hvp` is the Hessian-vector product H u of g . f, for given gradients g of the outputs.

Backward is J^T g, and H is symmetric, so these two also give both derivatives of backward. They are
made of differentiable operators, which gives the higher orders. `t_x` is the tangent of `x`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnhead_ext import kernels, spec
from attnhead_ext.autograd import _dense
from attnhead_ext.autograd._operator import ByName
from attnhead_ext.autograd._stages import per_head_product, product
from attnhead_ext.spec import Problem


def jvp(problem: Problem, direction: ByName) -> tuple[Tensor, Tensor]:
    """Of out and lse."""
    out, lse, _ = kernels.new_results(problem, needs_lse=True, trains=False)
    assert lse is not None
    t_out, t_lse = out.zero_(), lse.zero_()
    for linearized, rows, _ in _sequences(problem, direction):
        own_out, own_lse = linearized.jvp()
        t_out, t_lse = _placed(t_out, own_out, -2, rows), _placed(t_lse, own_lse, -1, rows)
    return t_out, t_lse


def hvp(
    problem: Problem, direction: ByName, grad_out: Tensor, grad_lse: Tensor | None
) -> dict[str, Tensor | None]:
    """The tangents of the gradients of q, k, v, a float mask and the sinks."""
    q, k, v = (torch.zeros_like(x) for x in (problem.q, problem.k, problem.v))
    mask, sinks = None, None if problem.sinks is None else torch.zeros_like(problem.sinks)
    for linearized, rows, keys in _sequences(problem, direction):
        own_grad_lse = 0.0 if grad_lse is None else grad_lse[..., rows, None]
        own_q, own_k, own_v, logits = linearized.hvp(grad_out[..., rows, :], own_grad_lse)
        q = _placed(q, own_q, -2, rows)
        k, v = _placed(k, own_k, -2, keys), _placed(v, own_v, -2, keys)
        if sinks is not None:
            sinks = sinks + logits[..., -1].sum(-1).sum_to_size(sinks.shape)
        if problem.mask is not None and problem.mask.is_floating_point():
            mask = logits[..., : k.shape[-2]].sum_to_size(problem.mask.shape).to(problem.mask.dtype)
    return {"q": q, "k": k, "v": v, "mask": mask, "sinks": sinks}


class _Linearized:
    """A problem that is not packed, with its weights and their tangent."""

    def __init__(self, problem: Problem, direction: ByName) -> None:
        self.problem = problem
        t_q, t_k, t_v = (
            torch.zeros_like(getattr(problem, name)) if (t := direction[name]) is None else t
            for name in "qkv"
        )
        self.q, self.t_q = problem.q.to(problem.arithmetic), t_q.to(problem.arithmetic)
        self.k, self.v, self.t_k, self.t_v = (
            spec.used_rows(problem, x) for x in (problem.k, problem.v, t_k, t_v)
        )
        scores = _dense.scores(problem)
        self.t_scores = self._per_head((self.t_q, self.k.mT), (self.q, self.t_k.mT)) * problem.scale
        self.derivatives = spec.curve_derivatives(problem, scores)
        t_logits = self._through_curves(self.t_scores)
        t_mask, t_sinks = direction["mask"], direction["sinks"]
        if t_mask is not None:
            t_logits = t_logits + t_mask.to(t_logits.dtype)
        if problem.sinks is not None and t_sinks is None:
            t_sinks = torch.zeros_like(problem.sinks)
        t_logits = _dense.with_sink(t_logits, t_sinks)
        self.weights = _dense.weights(problem, scores)
        self.t_lse = (self.weights * t_logits).sum(-1, keepdim=True)
        self.t_weights = self.weights * (t_logits - self.t_lse)

    def jvp(self) -> tuple[Tensor, Tensor]:
        pattern, t_pattern = (
            _dense.dropped(self.problem, x) for x in (self.weights, self.t_weights)
        )
        return self._per_head((t_pattern, self.v), (pattern, self.t_v)), self.t_lse.squeeze(-1)

    def hvp(self, grad_out: Tensor, grad_lse: Tensor | float) -> tuple[Tensor, ...]:
        """The tangents of the gradients of q, k, v and the logits."""
        problem, weights, t_weights = self.problem, self.weights, self.t_weights
        grad_out, keys = grad_out.to(problem.arithmetic), problem.k.shape[-2]
        no_value = None if problem.sinks is None else torch.zeros_like(problem.sinks)
        grad_weights, t_grad_weights = (
            _dense.with_sink(_dense.dropped(problem, self._per_head((grad_out, v.mT))), no_value)
            for v in (self.v, self.t_v)
        )
        centred = grad_weights - (weights * grad_weights).sum(-1, keepdim=True) + grad_lse
        t_mean = (t_weights * grad_weights + weights * t_grad_weights).sum(-1, keepdim=True)
        t_grad_logits = t_weights * centred + weights * (t_grad_weights - t_mean)

        grad_logits = (weights * centred)[..., :keys]
        grad_scores = self._through_curves(grad_logits)
        t_grad_scores = self._through_curves(t_grad_logits[..., :keys])
        if self.derivatives is not None:
            t_grad_scores = t_grad_scores + grad_logits * self.t_scores * self.derivatives[1]
        return (
            self._per_head((t_grad_scores, self.k), (grad_scores, self.t_k)) * problem.scale,
            self._per_group((t_grad_scores, self.q), (grad_scores, self.t_q)) * problem.scale,
            self._per_group((_dense.dropped(problem, t_weights), grad_out)),
            t_grad_logits,
        )

    def _through_curves(self, per_score: Tensor) -> Tensor:
        return per_score if self.derivatives is None else per_score * self.derivatives[0]

    def _per_head(self, *pairs: tuple[Tensor, Tensor]) -> Tensor:
        """The sum of a @ b."""
        first, *others = (per_head_product(a, b, 1.0) for a, b in pairs)
        return sum(others, first)

    def _per_group(self, *pairs: tuple[Tensor, Tensor]) -> Tensor:
        """The sum of a.mT @ b, also over the heads that share a KV head."""
        first, *others = (product(a.mT, b, self.k.shape[-3], 1.0) for a, b in pairs)
        return sum(others, first)


def _sequences(whole: Problem, direction: ByName) -> Iterator[tuple[_Linearized, slice, slice]]:
    for problem, rows, keys in whole.sequences():
        own = dict(direction)
        for name, tokens in (("q", rows), ("k", keys), ("v", keys)):
            if (tangent := own[name]) is not None:
                own[name] = tangent[..., tokens, :]
        yield _Linearized(problem, own), rows, keys


def _placed(whole: Tensor, part: Tensor, dim: int, tokens: slice) -> Tensor:
    part = part.to(whole.dtype)
    if tokens.stop is None:
        return part
    return whole.slice_scatter(part, whole.ndim + dim, tokens.start, tokens.stop)
