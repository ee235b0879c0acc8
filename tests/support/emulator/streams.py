"""Stand-ins for torch's CUDA streams and graphs, for code that runs on the emulator."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    """Records operators, and replays them on the same tensors."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        results = operator(*arguments, **options or {})
        if not operator.is_view:
            self.steps.append((operator, arguments, options or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, results in self.steps:
            new = operator(*arguments, **options)
            for old, value in zip(tree_leaves(results), tree_leaves(new), strict=True):
                if isinstance(old, torch.Tensor) and old is not value:
                    old.data.copy_(value)


def standing_in():
    """The emulator runs each launch to its end at once, so its streams have nothing to do."""
    return mock.patch.multiple(
        torch.cuda,
        Stream=object,
        stream=nullcontext,
        synchronize=lambda *_: None,
        CUDAGraph=Graph,
        graph=lambda graph: graph,
    )
