"""What the tools should give, from a model's own eager attention and plain hooks."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

Change = Callable[[str, Tensor], Tensor]  # of a module's path and its [batch, tokens, heads, dim]

_WRITERS = re.compile(
    r"(att\w*|mixer|temporal_block)\.(\d\.)?(o_proj|o_[ab]_proj|out_proj|out|dense|c_proj|[wW]o|output.dense|"
    r"experts.output_linear)(.linear)?$"
)


class Eager:
    def __init__(self, model: Any) -> None:
        self.model, self._paths = model, {x: path for path, x in model.named_modules()}
        # Of the latest run, by path: each call's output and pattern.
        self.outs: dict[str, list[Tensor]] = {}
        self.patterns: dict[str, list[Tensor]] = {}

    def run(self, inputs: dict[str, Any], change: Change = lambda _, x: x) -> Any:
        self.outs, self.patterns = {}, {}

        def hooked(function: Any) -> Any:
            def attend(module: nn.Module, *given: Any, **options: Any) -> Any:
                out, pattern, *others = function(module, *given, **options)
                path = self._paths[module]
                self.patterns.setdefault(path, []).append(pattern)
                self.outs.setdefault(path, []).append(out := change(path, out))
                return out, pattern, *others

            return attend

        with ExitStack() as stack:
            for file in {sys.modules[type(x).__module__] for x in self._paths}:
                for name in [x for x in vars(file) if x.endswith("eager_attention_forward")]:
                    stack.enter_context(mock.patch.object(file, name, hooked(getattr(file, name))))
            return self.model(**inputs, use_cache=False)

    def attribution(self, inputs: dict[str, Any], token: int) -> dict[str, Tensor]:
        """Each head's output times its gradient, where only the residual stream has one."""
        with self._all_else_held(), torch.enable_grad():
            logits = self.run(inputs, lambda _, x: x.detach().requires_grad_()).logits
            logits[:, -1, token].mean().backward()
        return {
            path: sum((x * (0 if x.grad is None else x.grad)).sum((0, 1, 3)) for x in outs).detach()  # type: ignore[union-attr]
            for path, outs in self.outs.items()
        }

    @contextmanager
    def _all_else_held(self) -> Iterator[None]:
        """Inside the blocks, only norms and the attention's own output projections are followed."""

        def held(_: object, given: Any, options: Any) -> Any:
            def cut(x: Any) -> Any:
                return x.detach() if isinstance(x, Tensor) else x

            return tuple(map(cut, given)), {name: cut(x) for name, x in options.items()}

        def with_scale_held(norm: Any, given: Any, out: Tensor) -> Tensor:
            size = (
                given[0].var(-1, correction=0, keepdim=True) + getattr(norm, "eps", 1e-5)
            ).sqrt()
            bias = 0 if getattr(norm, "bias", None) is None else norm.bias
            return (out - bias) * size / size.detach() + bias  # type: ignore[no-any-return]

        def with_root_held(x: Tensor, exponent: Any) -> Tensor:
            is_root = isinstance(exponent, float) and abs(exponent) == 0.5
            return power(x.detach() if is_root else x, exponent)

        power, config = torch.pow, self.model.config.get_text_config()
        with ExitStack() as stack:
            for module, path in self._paths.items():
                has_matrix = any(x.ndim > 1 for x in module.parameters(recurse=False))
                has_matrix |= "Router" in type(module).__name__  # which may use a child's weight
                is_norm, in_block = "Norm" in type(module).__name__, re.search(r"\.\d", path)
                is_leaf = not any(
                    re.search("Attention|Hyper", type(x).__name__) for x in module.modules()
                )
                if (
                    has_matrix
                    and in_block
                    and is_leaf
                    and not is_norm
                    and not _WRITERS.search(path)
                ):
                    stack.enter_context(module.register_forward_pre_hook(held, with_kwargs=True))
                is_fused = (
                    isinstance(module, nn.LayerNorm) or type(module).__name__ == "OlmoLayerNorm"
                )
                if is_fused and not re.match(r"(cls|lm_head|generator_\w+)\.", path):
                    stack.enter_context(module.register_forward_hook(with_scale_held))
            for name in ("rsqrt", "sigmoid", "softmax"):  # norms' scales, and gates
                stack.enter_context(mock.patch.object(torch, name, _constant(getattr(torch, name))))
            for name in ("torch.pow", "torch.Tensor.__pow__"):
                stack.enter_context(mock.patch(name, with_root_held))
            stack.enter_context(mock.patch("torch.nn.functional.rms_norm", _rms_norm))
            stack.enter_context(mock.patch.dict(vars(config), final_logit_softcapping=None))
            yield


def _constant(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *given, **options: function(*given, **options).detach()


def _rms_norm(x: Tensor, _: object, weight: Any = None, eps: float | None = None) -> Tensor:
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + (eps or torch.finfo(x.dtype).eps))
    return x if weight is None else x * weight
