// The fused entry points, and what they require. Python has chosen the kernel.
#include <initializer_list>

#include "cuda/fused/backward_workspace.cuh"
#include "cuda/fused/kernels.h"

namespace attnhead::cuda {
namespace {

void require_chunked(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.rows == 0 || tensor.columns == 0) continue;
    if (!is_chunked(tensor) || (tensor.head_stride | tensor.batch_stride) % 16 != 0) {
      throw std::invalid_argument("the fused kernels need rows of whole, aligned 16-byte chunks");
    }
  }
}

void require_fusable(const Backend& backend, const Problem& p, const Tensor& out = {}) {
  if (!backend.has_tensor_cores() || !is_16_bit(p.q.dtype) ||
      larger(p.q.columns, p.v.columns) > kMaxFusedDim) {
    throw std::invalid_argument("the fused kernels need sm_80, a 16-bit dtype and dims up to 256");
  }
  require_chunked({p.q, p.k, p.v, out});
}

void require_forward(const Backend& backend, const AttentionParams& p) {
  require_fusable(backend, p, p.out);
  if (p.row_state.present() && p.row_state.column_stride != 4) {
    throw std::invalid_argument("row_state must have dense rows");
  }
}

void require_backward(const Backend& backend, const AttentionBackwardParams& p) {
  require_fusable(backend, p, p.out);
  require_chunked({p.grad_out, p.grad_q, p.grad_k, p.grad_v});
  const auto [rows, columns] = Backend::workspace_shape(p.q.rows, p.q.columns, p.v.columns);
  const Tensor& given = p.workspace;
  const auto offsets =
      reinterpret_cast<intptr_t>(given.data) | given.head_stride | given.batch_stride;
  if (offsets % 16 != 0 || given.dtype != DType::kFloat32 || given.heads != p.q.heads ||
      given.rows != rows || given.columns != columns || given.column_stride != 4 ||
      given.row_stride != 4 * columns) {
    throw std::invalid_argument("workspace must be aligned, contiguous float32 of workspace_shape");
  }
}

void require_hopper(const Backend& backend, const AttentionParams& p,
                    std::initializer_list<Tensor> loaded) {
  if (!backend.has_warpgroups() || !p.tile_counter.present()) {
    throw std::invalid_argument("the Hopper kernels need sm_90a and a tile_counter");
  }
  for (const Tensor& tensor : loaded) {
    if (!sm90::tma_can_address(tensor)) {
      throw std::invalid_argument("the Hopper kernels need tensors that TMA can address");
    }
  }
}

}  // namespace

std::pair<int, int> Backend::workspace_shape(int queries, int dim, int value_dim) {
  return {round_up(queries, Workspace::kRowPadding),
          Workspace::kTermColumns + dim_bucket(dim, value_dim)};
}

void Backend::run(const AttentionParams& p) const {
  require_forward(*this, p);
  sm80::launch_forward(*this, p);
}

void Backend::run(const OnHopper<AttentionParams>& p) const {
  require_forward(*this, p);
  require_hopper(*this, p, {p.q, p.k, p.v});
  sm90::launch_forward(*this, p);
}

void Backend::run(const DecodeParams& p) const {
  require_fusable(*this, p, p.out);
  if (!p.partials.present()) throw std::invalid_argument("partials must be a tensor");
  sm80::launch_decode(*this, p);
}

void Backend::run(const StatisticsParams& p) const {
  require_fusable(*this, p);
  sm80::launch_statistics(*this, p);
}

void Backend::run(const AttentionBackwardParams& p) const {
  require_backward(*this, p);
  launch_prepare_rows(*this, p);
  sm80::launch_backward(*this, p);
  launch_write_grad_q(*this, p, /*by_fours=*/false);
}

void Backend::run(const OnHopper<AttentionBackwardParams>& p) const {
  require_backward(*this, p);
  require_hopper(*this, p, {p.q, p.k, p.v, p.grad_out});
  launch_prepare_rows(*this, p);
  sm90::launch_backward(*this, p);
  launch_write_grad_q(*this, p, /*by_fours=*/true);
}

}  // namespace attnhead::cuda
