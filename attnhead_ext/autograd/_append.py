"""The operator that adds tokens to a cache. It writes in place, and has no derivatives."""

from typing import Any

import torch
from torch import Tensor

from attnhead_ext import kernels
from attnhead_ext.autograd._operator import LIBRARY
from attnhead_ext.autograd._routes import dispatch, is_ordinary, ordinary_gradient
from attnhead_ext.autograd._signature import Signature
from attnhead_ext.spec import WRITTEN_FIELDS, Append, Problem


def append(given: Append) -> None:
    if is_ordinary(given):
        return _append(given)
    with torch.no_grad():
        dispatch(torch.ops.attnhead_ext._append.default, given)


def step_at_once(
    given: Append, problem: Problem, from_outside: tuple[object, ...]
) -> Tensor | None:
    """Appends and attends in one call of the binding, and returns [batch, queries, heads, dim].

    `from_outside` has those of their tensors that the caller has not made itself. The result is
    None, with nothing done, unless those are ordinary, need no gradient and suit the kernels.
    """
    if ordinary_gradient(from_outside) is not False:
        return None
    backend = kernels.backend_at_hand(given.new_k)
    return None if backend is None or backend.step is None else backend.step(given, problem)


def _append(given: Append) -> None:
    kernels.on_device(kernels.append, given.new_k, given)


def _kernel(*flat: Any) -> None:
    _append(Append(*flat))


LIBRARY.define(f"_append({Signature[Append](Append).schema(WRITTEN_FIELDS)}) -> ()")
LIBRARY.impl("_append", _kernel, "CPU")
LIBRARY.impl("_append", _kernel, "CUDA")
torch.library.register_fake("attnhead_ext::_append", lambda *_: None, lib=LIBRARY)
