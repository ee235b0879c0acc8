"""Which kernels a call of attention would run on, and why."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnhead_ext import autograd, kernels, spec
from attnhead_ext.functional._inputs import Mask, describe_call


@dataclass(frozen=True, repr=False)
class Plan:
    """Printing it also says why each faster kernel was passed over."""

    _forward: kernels.Choice
    _backward: kernels.Choice | None

    @property
    def forward(self) -> str:
        return self._forward.kernel

    @property
    def backward(self) -> str | None:
        """None if no gradient is wanted."""
        return None if self._backward is None else self._backward.kernel

    def __repr__(self) -> str:
        lines = []
        for title, choice in (("forward", self._forward), ("backward", self._backward)):
            if choice is not None:
                lines.append(f"{title}: {choice.kernel}")
                lines += [f"  not {name}: {why}" for name, why in choice.passed_over.items()]
        return "\n".join(lines)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask = None,
    *,
    return_lse: bool = False,
    **options: Unpack[spec.Options],
) -> Plan:
    """The kernels that `attention` would choose for these arguments, here and now. It runs none."""
    spec.require_flag("return_lse", return_lse)
    spec.require_tensor("q", q)
    spec.require_tensor("v", v)
    if q.is_meta:
        raise ValueError("q is on meta, where no kernel runs")
    with torch.random.fork_rng(devices=[q.device] if q.is_cuda else []):  # dropout draws its seeds
        problem = describe_call(q, k, v, mask, **options)
    if autograd.is_free_to_read(problem.q):
        problem.require_valid_values()

    def choice(job: kernels.Job) -> kernels.Choice:
        return kernels.on_device(kernels.choice_for, problem.q, problem, job)

    if autograd.will_train(problem):
        mask_needs_grad = problem.mask is not None and problem.mask.requires_grad
        return Plan(choice("training"), choice(kernels.backward_job(problem, mask_needs_grad)))
    return Plan(choice("inference"), None)
