"""Following the heads' outputs through any model's residual stream, one operation at a time.

Each tensor of a run has a role. A head's output is HEAD until it is added to the stream. A product
of the STREAM with weights reads it, and all that comes of that is INDIRECT: an MLP, a recurrent
block, a gate. Where a direct tensor meets any other, the other is cut out of autograd's graph. So
the graph has only the direct paths, and needs no description of the model.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from attnhead_ext.capture import Attachment, AttentionCall, Edit, Hook, in_this_thread
from attnhead_ext.compat import torch_internals
from attnhead_ext.probing import differentiating, hidden_runs

_PRODUCT_NODES = re.compile("mm|matmul|conv|linear", re.IGNORECASE)
# Each with the place of its bias among the tensors, if it may have one.
_PRODUCTS = dict.fromkeys(("matmul", "mm", "bmm", "einsum", "tensordot", "grouped_mm")) | {
    "addmm": 0,
    "baddbmm": 0,
    **dict.fromkeys(("linear", "conv1d", "conv2d"), 2),
}
# These take no more than a shape or a dtype from any other tensor.
_ONE_OPERAND = re.compile(r"__get__|register_hook|to|new_\w+|\w+_(as|like)")
SCALINGS = ("mul", "multiply", "div", "divide", "truediv")
_SAME_IN_PLACE = {f"{side}{x}": x for side in "ir" for x in ("add", "sub", "matmul", *SCALINGS)}
_ROLE, _IS_CUT = "attnhead role", "attnhead cut"  # in the metadata of autograd's nodes


class Role(IntEnum):
    CONSTANT = 0  # comes of no head
    INDIRECT = 1
    HEAD = 2
    STREAM = 3


def role_of(node: Node | None) -> Role:
    """For the tensors that this node made. It is found from the graph, which also has the steps
    that no mode sees, such as those between devices."""
    if node is None:
        return Role.CONSTANT
    notes: Any = node.metadata
    if _ROLE not in notes:
        role = max((role_of(x) for x, _ in node.next_functions), default=Role.CONSTANT)
        notes[_ROLE] = Role.INDIRECT if role is Role.STREAM and is_product(node) else role
    return Role(notes[_ROLE])


def with_role(x: Tensor, role: Role) -> Tensor:
    if x.grad_fn is not None:
        x.grad_fn.metadata[_ROLE] = role  # type: ignore[index]
    return x


def is_product(node: Node) -> bool:
    return _PRODUCT_NODES.search(node.name()) is not None


def nodes_before(x: Tensor, goes_on: Callable[[Node], bool]) -> set[Node]:
    """Those that lead to `x` from some head, as far back as `goes_on` allows."""
    found, waiting = set[Node](), [x.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in found or not role_of(node) or _IS_CUT in node.metadata:  # type: ignore[operator]
            continue
        found.add(node)
        waiting += [x for x, _ in node.next_functions] if goes_on(node) else []
    return found


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class StreamTracer(TorchFunctionMode):
    """For one run. With `holds_scales`, norms' scales are constants, so the stream is linear."""

    def __init__(self, attached: Attachment, holds_scales: bool) -> None:
        super().__init__()
        self.attached, self._holds_scales = attached, holds_scales
        # The leaves of the graph: each call's output, with its layer, and all else that is added.
        self.heads: list[tuple[int, Tensor]] = []
        self.parts: list[Tensor] = []
        self.entries: dict[Any, Tensor] = {}  # by node: the heads' writes, as they join the stream
        self.reads: list[tuple[Any, Tensor]] = []  # a product's node, and the stream that it read
        self.trail: list[tuple[str, Tensor]] = []  # direct tensors, with the module that made each
        self._running = [""]
        self._head_of: dict[Any, int] = {}  # places in `heads`, by node

    @contextmanager
    def tracing(self, *hooks: Hook, unedited: bool = False) -> Iterator[None]:
        """Around the run. Take gradients afterwards, inside `differentiating`."""
        model = self.attached.model
        with differentiating(model), ExitStack() as stack:
            for path, module in model.named_modules():
                self._follow(path, module, stack)
            with hidden_runs(self.attached, *hooks, self._cut_heads, unedited=unedited), self:
                yield

    def entries_before(self, x: Tensor) -> list[Tensor]:
        """The writes that reach `x`."""
        nodes = nodes_before(x, lambda node: node not in self.entries)
        return [entry for node, entry in self.entries.items() if node in nodes]

    def heads_in(self, entry: Tensor) -> list[tuple[int, Tensor]]:
        places = (self._head_of.get(node) for node in nodes_before(entry, lambda _: True))
        return [self.heads[at] for at in sorted(x for x in places if x is not None)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _ONE_OPERAND.fullmatch(name) or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if name in _NORMS and self.follows_norm_of(args[0] if args else kwargs["input"]):
            with self:
                return _NORMS[name](*args, **kwargs)
        plain = _SAME_IN_PLACE.get(name.strip("_"), name.strip("_"))
        is_in_place = name in (f"{plain}_", f"__i{plain}__", "__setitem__")
        return self.apply(func, plain, is_in_place, args, kwargs)

    def follows_norm_of(self, x: Tensor) -> bool:
        return self._holds_scales and role_of(x.grad_fn) >= Role.HEAD

    def apply(self, func: Any, name: str, is_in_place: bool, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in torch_internals.leaves((args, kwargs)) if isinstance(x, Tensor)]
        roles = [role_of(x.grad_fn) for x in tensors]
        if (role := max(roles, default=Role.CONSTANT)) < Role.HEAD:
            return func(*args, **kwargs)
        at = place_of_scale(tensors) if name in SCALINGS else None
        if at is not None and roles[1 - at] is Role.INDIRECT:  # a norm's scale, after the weights
            return with_role(func(*args, **kwargs), Role.INDIRECT)
        is_reading = name in _PRODUCTS and role is Role.STREAM and Role.INDIRECT not in roles
        if is_reading and roles.count(role) == 1:
            result = func(*args, **kwargs)
            self.reads.append((result.grad_fn, tensors[roles.index(role)]))
            return with_role(result, Role.INDIRECT)

        joins = name in ("add", "sub") and len(tensors) == 2 and min(roles) < role
        joins = Role.HEAD in roles and (role is Role.STREAM or (joins and _are_alike(*tensors)))
        for at, x in enumerate(tensors if joins else ()):
            if roles[at] is Role.HEAD:  # a copy, since the sum may be written into it
                is_target = is_in_place and at == 0
                entry = x.clone() if is_target else x
                if is_target:
                    x.copy_(entry)
                self.entries[entry.grad_fn] = entry
            elif roles[at] is Role.INDIRECT:  # as where a picture's features start a new stream
                x.grad_fn.metadata[_IS_CUT] = True  # type: ignore[index,union-attr]
        held = self._held(name, tensors, roles)
        if is_in_place and held[0] is not tensors[0]:
            held[0] = tensors[0].copy_(held[0].clone())
        replaced = iter(held)
        args, kwargs = torch_internals.map_only(Tensor, lambda _: next(replaced), (args, kwargs))
        result = func(*args, **kwargs)
        if joins or name in _PRODUCTS:
            with_role(args[0] if result is None else result, Role.STREAM if joins else role)
        return result

    def _held(self, name: str, tensors: list[Tensor], roles: list[Role]) -> list[Tensor]:
        """The operands, of which only the direct ones are still in the graph."""
        scale = place_of_scale(tensors) if name in SCALINGS and self._holds_scales else None
        if scale is not None and min(roles) >= Role.HEAD:
            roles = [Role.INDIRECT if at == scale else x for at, x in enumerate(roles)]
        held = []
        for at, (x, role) in enumerate(zip(tensors, roles, strict=True)):
            if role >= Role.HEAD or not x.is_floating_point():
                held.append(x)
            elif name in SCALINGS or _PRODUCTS.get(name, at) != at:
                held.append(x.detach())
            else:  # a copy, since FSDP frees a bias once its module has run
                self.parts.append(x.detach().clone().requires_grad_())
                held.append(self.parts[-1])
        return held

    def _cut_heads(self, call: AttentionCall) -> Edit:
        leaf = call.activations.out.detach().requires_grad_()
        out = with_role(leaf.clone(), Role.HEAD)
        self._head_of[out.grad_fn] = len(self.heads)
        self.heads.append((call.layer, leaf))
        return lambda activations: activations._replace(out=out)

    def _follow(self, path: str, module: nn.Module, stack: ExitStack) -> None:
        def note(values: Any) -> None:
            for x in torch_internals.leaves(values):
                if isinstance(x, Tensor) and role_of(x.grad_fn) >= Role.HEAD:
                    self.trail.append((self._running[-1], x))

        def entered(_: nn.Module, given: Any) -> None:
            note(given)
            self._running.append(path)

        def left(_: nn.Module, __: object, outputs: Any) -> None:
            note(outputs)
            self._running.pop()

        if self._holds_scales and not isinstance(module, torch.jit.ScriptModule):
            stack.enter_context(module.register_forward_pre_hook(in_this_thread(entered)))
            stack.enter_context(module.register_forward_hook(in_this_thread(left)))


def place_of_scale(factors: list[Tensor]) -> int | None:
    """If one of two factors is a single number for all the other's features, as in a norm."""
    widths = [x.shape[-1] if x.ndim else 1 for x in factors]
    return widths.index(1) if len(widths) == 2 and widths.count(1) == 1 else None


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """A bias has fewer dimensions than what it is added to."""
    return first.shape == second.shape


# torch's fused norms, written out so that their scales can be told from the rest.


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    x = widened(input).contiguous().flatten(-len(normalized_shape))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    x = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).view(input.shape)
    return (x if weight is None else x * weight).to(input.dtype)


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Tensor:
    x = widened(input)
    mean = x.mean([*range(-len(normalized_shape), 0)], keepdim=True)
    x = _rms_norm(x - mean, normalized_shape, weight, eps)
    return (x if bias is None else x + bias).to(input.dtype)


def _normalize(
    input: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)  # type: ignore[no-any-return]


_NORMS: dict[str, Callable[..., Tensor]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "normalize": _normalize,
}
