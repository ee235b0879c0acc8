"""Finding where a model attends, by running it once and following what each tensor depends on."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from attnhead_ext.capture._layer import Layer
from attnhead_ext.capture._layout import Kind
from attnhead_ext.capture._runs import in_this_thread
from attnhead_ext.capture._shards import differs_between_ranks, is_dtensor, meshes_of
from attnhead_ext.capture._torch.arguments import FunctionArguments, hides_later_keys
from attnhead_ext.capture._torch.redirection import OnOurKernels, uncompiled
from attnhead_ext.compat import stored, torch_internals
from attnhead_ext.functional import AboutKeys, Observer, observing
from attnhead_ext.spec import Problem

_PRODUCTS = frozenset(["matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum"])
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


@stored
class TokenUse(NamedTuple):
    """How a model reads tokens."""

    inputs: frozenset[int]  # which of the example's tensors hold them
    vocabulary: int
    positions: int | None  # the rows of its table of positions, if it has one
    dim: int = 1  # where those tensors have their tokens


@dataclass
class Discovery:
    layers: dict[nn.Module, list[Layer]] = field(default_factory=dict)  # by the module that calls
    tokens: TokenUse | None = None
    token_tables: list[Tensor] = field(default_factory=list)  # their embeddings' weights
    calls_flex: bool = False


def discover(model: nn.Module, run: Callable[[], object], inputs: Sequence[Tensor]) -> Discovery:
    """`run` calls the model on `inputs`, no two of which share memory."""
    tracer, redirection = _Tracer(inputs), OnOurKernels()
    entered, left = in_this_thread(tracer.entered), in_this_thread(tracer.left)
    with ExitStack() as stack:
        for module in (x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)):
            stack.enter_context(module.register_forward_pre_hook(entered, prepend=True))
            stack.enter_context(module.register_forward_hook(left, always_call=True))
        with uncompiled, observing(tracer), tracer, redirection:
            run()
    return replace(tracer.result(), calls_flex=redirection.has_seen_flex)


class _Origin(NamedTuple):
    sources: int = 0  # a bit for each input, and then for each attention call's output
    is_scores: bool = False  # comes from a product that may be of queries and keys
    softmax_line: str | None = None  # where a softmax made it from such scores


class _Lookup(NamedTuple):
    is_of_input_itself: bool  # and not of something made from it, such as zeros of its shape
    table: Tensor


class _Tracer(TorchFunctionMode, Observer):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._inputs = inputs
        self._running: list[nn.Module] = []  # the innermost is the last
        self._layers: dict[nn.Module, list[Layer]] = {}
        self._calls: dict[nn.Module, int] = {}  # in its latest forward
        self._origins: WeakKeyDictionary[object, _Origin] = WeakKeyDictionary()  # by storage
        self._source_count = 0
        self._last_self_attention = 0  # its bit among the sources
        self._tables: dict[int, list[_Lookup]] = {}  # by input
        self._beside_tokens: set[int] = set()  # inputs such as positions and token types
        self._positions: int | None = None
        self._shapes: set[tuple[int, int]] = set()  # each call's batch and queries
        for x in inputs:
            self._mark_as_source(x, 0)

    def entered(self, module: nn.Module, _: object) -> None:
        self._running.append(module)
        self._calls[module] = 0  # it may run at several depths

    def left(self, *_: object) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if torch_internals.is_inside_torch_func():  # as for a mask; its tensors have no storage
            return result
        operands = _tensors((args, kwargs))
        if name == "embedding":
            self._note_embedding(*operands[:2])
        origins = [x for x in map(self._origin, operands) if x.sources]
        if not origins:
            return result
        sources, is_scores = 0, any(x.is_scores for x in origins)
        line = next((x.softmax_line for x in origins if x.softmax_line), None)
        for origin in origins:
            sources |= origin.sources
        # On [batch, queries, keys, heads], a linear layer mixes the heads' scores or patterns.
        if name in _PRODUCTS or (name == "linear" and operands[0].ndim < 4):
            if name != "linear" and len(origins) > 1 and line is not None:
                self._refuse_own_softmax(line)
            is_batched = all(x.ndim > 2 for x in operands)  # as with learned queries, and no weight
            is_scores, line = name != "linear" and (len(origins) > 1 or is_batched), None
        elif name == "softmax" and is_scores:
            line = _users_line()
        for x in operands[:1] if name == "__setitem__" else _tensors(result):
            self._origins[x.untyped_storage()] = _Origin(sources, is_scores, line)
        return result

    def attended(self, problem: Problem, out: Tensor, keys: AboutKeys) -> Tensor:
        module, arguments = self._running[-1], FunctionArguments(problem, keys)
        heads, (batch, queries, _) = arguments.heads, arguments.sizes
        self._require_one_dimension_of_heads(problem)
        layers, place = self._layers.setdefault(module, []), self._calls[module]
        self._calls[module] += 1
        q, k, v = (self._origin(x).sources for x in problem[:3])
        kind = self._kind(problem, keys, q, k)
        if place == len(layers):
            mesh = self._ranks_that_share(problem.q)
            heads *= 1 if mesh is None else mesh.size()
            layers.append(Layer(kind, heads, (*range(heads),), mesh=mesh))
        layers[place].kinds_by_depth += (kind,)
        layers[place].shares_queries = bool(self._last_self_attention & q & ~k)
        if kind != "cross":
            self._last_self_attention = 1 << self._source_count
        # Straight after the embeddings, only the first of the inputs that were added up is tokens.
        if q >> len(self._inputs) == 0:
            self._beside_tokens.update([at for at in sorted(self._tables) if q >> at & 1][1:])
        self._shapes.add((batch, queries))
        self._mark_as_source(out, v)
        return out

    def aggregated(self) -> None:
        self._refuse_own_softmax(_users_line())

    def result(self) -> Discovery:
        given = frozenset(self._tables.keys() - self._beside_tokens)
        if not given:
            return Discovery(self._layers)
        tables = [
            max(self._tables[at], key=lambda x: (x.is_of_input_itself, len(x.table))).table
            for at in given
        ]
        shapes = {tuple(self._inputs[at].shape) for at in given}
        flipped = {shape[::-1] for shape in shapes}
        dim = 0 if flipped & self._shapes and not shapes & self._shapes else 1
        use = TokenUse(given, min(map(len, tables)), self._positions, dim)
        return Discovery(self._layers, use, tables)

    def _ranks_that_share(self, q: Tensor) -> Any:
        """Split weights may still give every rank all heads, and then all have the same q."""
        with_weights = (x for x in reversed(self._running) if any(True for _ in x.parameters()))
        mesh = next(meshes_of(next(with_weights, self._running[-1])), None)
        is_local = mesh is not None and not is_dtensor(q)
        return mesh if is_local and differs_between_ranks(q, mesh) else None

    def _kind(self, problem: Problem, keys: AboutKeys, q: int, k: int) -> Kind:
        """`q` and `k` are their sources."""
        if hides_later_keys(problem):
            return "decoder"
        # A cache among the inputs adds to the sources of self-attention's keys.
        only_inputs_differ = (q ^ k) >> len(self._inputs) == 0
        if not (q == k or (q and q | k == k and only_inputs_differ)):
            return "cross"
        # With more keys, either there is a cache or only some tokens ask, as in pooling.
        batch, queries, _ = FunctionArguments(problem, keys).sizes
        has_more_keys = problem.k.shape[-2] - keys.added > queries
        is_pooling = has_more_keys and not self._is_shape_of_input(q, batch, queries)
        return "cross" if is_pooling else "encoder"

    def _note_embedding(self, indices: Tensor, table: Tensor) -> None:
        sources = self._origin(indices).sources
        for at, x in enumerate(self._inputs):
            if sources == 1 << at and not x.is_floating_point():
                is_itself = indices.untyped_storage() is x.untyped_storage()
                self._tables.setdefault(at, []).append(_Lookup(is_itself, table))
        counts_up = indices.ndim and indices.shape[-1] > 1 and not indices.is_meta
        if not sources and counts_up and (indices.diff() == 1).all():
            self._positions = len(table)

    def _is_shape_of_input(self, sources: int, batch: int, queries: int) -> bool:
        inputs = (x for at, x in enumerate(self._inputs) if sources >> at & 1)
        return any(x.shape[:2] in ((batch, queries), (queries, batch)) for x in inputs)

    def _require_one_dimension_of_heads(self, problem: Problem) -> None:
        """A q of 3 dimensions is a batch for one head, and one of 5 has two for its batch."""
        q = problem.q
        if q.ndim == 4 or problem.query_spans is not None:
            return
        batch = q.shape[: max(q.ndim - 3, 1)]
        if batch.numel() == 1 or any(x.shape[: len(batch)] == batch for x in self._inputs):
            return
        if q.ndim > 3 or not self._is_shape_of_input(self._origin(q).sources, *q.shape[:2]):
            raise NotImplementedError(
                f"this model attends with a q of {q.ndim} dimensions, {list(q.shape)}, which does "
                "not start with the example's batch. Heads need one dimension of their own, as in "
                f"[batch, heads, tokens, dim], at {_users_line()}"
            )

    def _refuse_own_softmax(self, line: str) -> NoReturn:
        raise NotImplementedError(
            f"this model writes out its own softmax, at {line}\nReplace that, with the products "
            "before and after it, by F.scaled_dot_product_attention(q, k, v, ...)"
        )

    def _origin(self, x: Tensor) -> _Origin:
        return self._origins.get(x.untyped_storage(), _Origin())

    def _mark_as_source(self, x: Tensor, sources: int) -> None:
        self._origins[x.untyped_storage()] = _Origin(sources | 1 << self._source_count)
        self._source_count += 1


def _tensors(tree: Any) -> list[Tensor]:
    leaves = torch_internals.leaves(tree)
    return [
        x for x in leaves if isinstance(x, Tensor) and not is_lazy(x) and x.layout == torch.strided
    ]


def _users_line() -> str:
    """For a message: the innermost running line that is neither torch's nor ours."""
    lines = traceback.extract_stack()
    *_, line = (x for x in lines if not any(map(Path(x.filename).is_relative_to, _LIBRARIES)))
    return f"{line.filename}:{line.lineno}\n    {line.line}".rstrip()
