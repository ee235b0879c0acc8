"""Catching the attention calls of one module, in one thread, without editing its code."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext import spec
from attnhead_ext.autograd import enclosing_checkpoints
from attnhead_ext.capture._call import Activations
from attnhead_ext.capture._layer import INTERCEPTOR, Layer
from attnhead_ext.capture._layout import Kind
from attnhead_ext.capture._methods import ReplacedMethod
from attnhead_ext.capture._torch.arguments import FunctionArguments, hides_later_keys
from attnhead_ext.capture._torch.redirection import OnOurKernels, uncompiled
from attnhead_ext.compat import stored, stored_function, torch_internals
from attnhead_ext.functional import AboutKeys, Observer, current_observer, observing
from attnhead_ext.nn import AttentionHead, MultiheadAttention, on_nested
from attnhead_ext.spec import Problem


def interceptor_of(module: nn.Module) -> "Interceptor | None":
    return vars(module).get(INTERCEPTOR)


@stored
class Interceptor(ReplacedMethod):
    """Takes the place of one module's `forward`. The n-th call inside belongs to the n-th layer.

    Module hooks would not do: torch.compile does not notice new ones, and KeyboardInterrupt skips
    them, which would leave the mode on.
    """

    name, calls_flex = "forward", False

    def __init__(self, module: nn.Module, layers: list[Layer]) -> None:
        super().__init__(module)
        self.layers, vars(module)[INTERCEPTOR] = layers, self
        self._hook = module.register_forward_pre_hook(require_own_interceptor)
        vars(module).update({name: OtherMethod(self, name) for name in _other_methods(module)})

    def remove(self) -> None:
        own = vars(self.module)
        self._hook.remove()
        self.layers = []
        for name in [INTERCEPTOR, *(name for name, x in own.items() if isinstance(x, OtherMethod))]:
            del own[name]
        self.take_off(self.module)

    @torch_internals.not_compiled
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        forward, outer = self.__wrapped__, current_observer()
        is_being_discovered = outer is not None and not isinstance(outer, _OneForward | OtherMethod)
        if not self.layers or is_being_discovered:
            return forward(*arguments, **options)
        is_multihead = isinstance(self.module, nn.MultiheadAttention)
        if is_multihead and arguments and getattr(arguments[0], "is_nested", False):
            forward = partial(on_nested, self.module, forward)
        running = _OneForward(self, [*arguments, options.get("query"), options.get("key")])
        with (
            uncompiled if self.calls_flex else nullcontext(),
            observing(running),
            OnOurKernels(),
        ):
            result = forward(*arguments, **options)
        if running.calls != len(self.layers) and any(layer.hooks for layer in self.layers):
            raise RuntimeError(
                f"{type(self.module).__name__} made {running.calls} attention calls, and made "
                f"{len(self.layers)} when it was attached, so its heads cannot be told apart. Call "
                "attach again, with an example that it treats as it does this input"
            )
        return result


@stored
class OtherMethod(Observer):
    """Refuses to attend outside `forward`, as a decoding step might, where hooks would miss it."""

    def __init__(self, interceptor: Interceptor, name: str) -> None:
        self.interceptor, self.name = interceptor, name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self.interceptor.module
        return MethodType(getattr(type(module), self.name), module)

    @torch_internals.not_compiled
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if current_observer() is not None or not any(x.hooks for x in self.interceptor.layers):
            return self.__wrapped__(*arguments, **options)
        with observing(self), OnOurKernels():
            return self.__wrapped__(*arguments, **options)

    def attended(self, problem: Problem, out: Tensor, keys: AboutKeys) -> Tensor:
        raise NotImplementedError(
            f"{type(self.interceptor.module).__name__}.{self.name} attends outside forward, "
            "where its heads cannot be recorded or ablated. Call it from that module's forward"
        )


def _other_methods(module: nn.Module) -> list[str]:
    """Those that the model's own classes add."""
    ours = (AttentionHead, MultiheadAttention)
    return [
        name
        for name in dir(type(module))
        if isinstance(inspect.getattr_static(module, name, None), FunctionType)
        and not (name.startswith("__") or name in vars(module))
        and not any(hasattr(kind, name) for kind in ours)
    ]


class _OneForward(Observer):
    """One run of the module's `forward`."""

    def __init__(self, interceptor: Interceptor, arguments: list[Any]) -> None:
        self._module, self._layers = interceptor.module, interceptor.layers
        self._arguments, self.calls = arguments, 0
        self._latest: Activations | None = None
        self._checkpoints = _open_checkpoints()
        self._may_train = torch.is_grad_enabled() or self._checkpoints > 0

    def needed(self, problem: Problem) -> Problem:
        if self.calls < len(self._layers) and _has_pruned_heads(self._layers[self.calls], problem):
            return spec.with_only_heads(problem, self._layers[self.calls].heads)
        return problem

    def attended(self, problem: Problem, out: Tensor, keys: AboutKeys) -> Tensor:
        if self._may_train and _open_checkpoints() > self._checkpoints:
            raise NotImplementedError(
                f"{type(self._module).__name__} checkpoints the part of its own forward that "
                "attends, where backward would miss our kernels. Checkpoint the whole module, or "
                "move that part into a module of its own"
            )
        self.calls, self._latest = self.calls + 1, None
        if self.calls > len(self._layers):
            return out
        layer, dim = self._layers[self.calls - 1], out.ndim - 3
        if not layer.is_full_width:
            return self._edited(layer, problem, out, keys)
        if layer.built == 1:  # which has no dimension for its heads, maybe
            return torch.zeros_like(out)
        if _has_pruned_heads(layer, problem):
            problem = problem if problem.page_table is None else spec.without_pages(problem)
            problem, out = (
                spec.with_only_heads(problem, layer.heads),
                spec.select(out, dim, layer.heads),
            )
        out = self._edited(layer, problem, out, keys)
        if not problem.tokens_first:
            return layer.at_full_width(out, dim)
        return layer.at_full_width(out.transpose(dim, dim + 1), dim + 1).transpose(dim, dim + 1)

    def patterns(self, computed: Tensor) -> Tensor:
        if self._latest is None or not self._latest.has_other_weights:
            return computed
        return self._latest.patterns_of(range(computed.shape[1]))

    def _edited(self, layer: Layer, problem: Problem, out: Tensor, keys: AboutKeys) -> Tensor:
        if not layer.heads:
            return out
        arguments = FunctionArguments(problem, keys)
        if layer.kind is None and layer.hooks:
            layer.kind = self._kind(problem)
        by_token = arguments.by_token(out)
        self._latest = layer.edited(arguments, by_token, self._module)
        edited = self._latest.out
        if edited is by_token:
            return out
        edited = edited.transpose(1, 2).reshape(out.shape)
        return edited.contiguous() if out.is_contiguous() else edited  # the model may take a view

    def _kind(self, problem: Problem) -> Kind:
        """For our modules and torch's, which attach finds without running an example."""
        if hides_later_keys(problem):
            return "decoder"
        if not isinstance(self._module, nn.MultiheadAttention):
            return "encoder"
        query, key, *_ = (x for x in self._arguments if x is not None)
        return "encoder" if query is key or torch.equal(query, key) else "cross"


def _has_pruned_heads(layer: Layer, problem: Problem) -> bool:
    return layer.is_full_width and 1 < layer.built == problem.q.shape[-3]


def _open_checkpoints() -> int:
    checkpoints = enclosing_checkpoints()
    return 0 if checkpoints is None else len(checkpoints.in_forward)


@stored_function
def require_own_interceptor(module: nn.Module, _: object) -> None:
    """Any hook also keeps TransformerEncoderLayer from going round its attention in eval mode."""
    interceptor = interceptor_of(module)
    if interceptor is not None and interceptor.module is not module:
        raise NotImplementedError(
            "this is a shallow copy of an attached module, as DataParallel makes, and would run "
            "with the original's weights. Use DistributedDataParallel, or copy.deepcopy"
        )
