# Tensors are read through DLPack, and named tuples by their fields' names. The caller allocates
# every output. csrc/bindings says what each call requires.

from enum import Enum

from torch import Tensor

from attnhead_ext.kernels._blockwise import BlockGradients, QueryBlock
from attnhead_ext.kernels._outputs import Backward, Gradients, QueryStatistics, Results
from attnhead_ext.kernels._workspace import Workspace
from attnhead_ext.spec import Problem

build_record: str
max_length: int
max_head_dim: int
mask_cell: tuple[int, int]  # the queries and keys that one byte of a mask's summary covers

def are_canonical(
    tensor_type: type[Tensor], q: object, k: object, v: object, mask: object, grouped: bool, /
) -> bool: ...
def survey(types: tuple[type, ...], arguments: tuple[object, ...], /) -> bool | None: ...

class _Kernels:
    def product(self, left: Tensor, right: Tensor, out: Tensor, scale: float, /) -> None: ...
    def softmax(
        self, scores: Tensor, mask: Tensor | None, pattern: Tensor, causal: bool, /
    ) -> None: ...
    def softmax_backward(self, pattern: Tensor, grad: Tensor, grad_scores: Tensor, /) -> None: ...
    def attention(
        self,
        problem: Problem,
        mask_summary: Tensor | None,
        results: Results,
        tile_counter: Tensor | None,
        /,
    ) -> None: ...
    def decode(
        self,
        problem: Problem,
        mask_summary: Tensor | None,
        results: Results,
        partials: Tensor | None,
        /,
    ) -> None: ...
    def attention_backward(
        self,
        problem: Problem,
        mask_summary: Tensor | None,
        given: Backward,
        gradients: Gradients,
        workspace: Workspace | None,
        tile_counter: Tensor | None,
        /,
    ) -> None: ...
    def statistics(
        self,
        problem: Problem,
        mask_summary: Tensor | None,
        per_query: QueryStatistics,
        per_key: Tensor | None,
        takes_max: bool,
        splits: int,
        /,
    ) -> None: ...
    def busy_tasks(self) -> int: ...

class Cpu(_Kernels):
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @staticmethod
    def instruction_sets() -> list[str]: ...

# Absent from a CPU-only build.
class Cuda(_Kernels):
    class LiveCells(Enum):
        of_out = 0
        of_left = 1
        of_left_transposed = 2

    max_fused_row_bytes: int
    live_cell: int
    def __init__(self, device: int, stream: int, /) -> None: ...
    def has_tensor_cores(self) -> bool: ...
    def has_warpgroups(self) -> bool: ...
    def summarize_mask(self, mask: Tensor, summary: Tensor, /) -> None: ...
    decode_rows = _Kernels.decode
    hopper_attention = _Kernels.attention
    hopper_attention_backward = _Kernels.attention_backward
    def live_product(
        self,
        left: Tensor,
        right: Tensor,
        out: Tensor,
        live: Tensor,
        scale: float,
        accumulate: bool,
        live_cells: LiveCells,
        /,
    ) -> None: ...
    def find_live_cells(self, block: QueryBlock, /) -> None: ...
    def block_weights(
        self, block: QueryBlock, scores: Tensor, pattern: Tensor, lse: Tensor | None, /
    ) -> None: ...
    def block_statistics(
        self,
        block: QueryBlock,
        scores: Tensor,
        pattern: Tensor | None,
        per_query: QueryStatistics,
        /,
    ) -> None: ...
    def block_gradients(
        self, block: QueryBlock, scores: Tensor, pattern: Tensor, gradients: BlockGradients, /
    ) -> None: ...
    def multiprocessors(self) -> int: ...
    def backward_key_tile(
        self, dim: int, value_dim: int, is_float32: bool, on_hopper: bool, /
    ) -> int: ...
    @staticmethod
    def sums_shape(rows: int, dim: int, value_dim: int, /) -> tuple[int, int]: ...
