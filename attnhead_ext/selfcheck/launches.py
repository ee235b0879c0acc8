"""Ways to run a call on a GPU.

The last two show a kernel which ignores torch's stream. In them the inputs hold NaN, and the
lengths 0, until just before the call's turn comes.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnhead_ext._accuracy import Function, as_tuple

# Takes a function, its inputs, and the `kv_lengths` that it holds, if any.
Launch = Callable[[Function, Sequence[Tensor], Tensor | None], Sequence[Tensor]]


def at_once(call: Function, inputs: Sequence[Tensor], lengths: Tensor | None) -> Sequence[Tensor]:
    return as_tuple(call(*inputs))


def in_deterministic_mode(
    call: Function, inputs: Sequence[Tensor], lengths: Tensor | None
) -> Sequence[Tensor]:
    torch.use_deterministic_algorithms(True)
    try:
        return as_tuple(call(*inputs))
    finally:
        torch.use_deterministic_algorithms(False)


def on_a_side_stream(
    call: Function, inputs: Sequence[Tensor], lengths: Tensor | None
) -> Sequence[Tensor]:
    call(*inputs)  # loading a kernel waits for the whole GPU, which would hide a wrong stream
    restore, side = _blanked(inputs, lengths), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        _keep_busy(inputs[0].device)
        restore()
        return as_tuple(call(*inputs))


def in_a_graph(
    call: Function, inputs: Sequence[Tensor], lengths: Tensor | None
) -> Sequence[Tensor]:
    call(*inputs)  # which loads the kernels
    restore, graph = _blanked(inputs, lengths), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = as_tuple(call(*inputs))
    graph.replay()  # the next replay must not build on what this one leaves behind
    restore()
    graph.replay()
    return [result.clone() for result in results]


def _blanked(inputs: Sequence[Tensor], lengths: Tensor | None) -> Callable[[], None]:
    """Returns what puts the values back."""
    tensors = [*inputs] if lengths is None else [*inputs, lengths]
    values = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    def restore() -> None:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)

    return restore


def _keep_busy(device: torch.device) -> None:
    """Queues far more work than the host needs time to launch a call."""
    square = torch.zeros(4096, 4096, device=device)
    for _ in range(20):
        square = square @ square
