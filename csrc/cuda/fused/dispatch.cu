// The fused entry points: what they require, and which architecture's kernels serve a call.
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

void require_workspace(const AttentionBackwardParams& p) {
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

bool takes_sm90(const Backend& backend, const AttentionParams& p) {
  return backend.has_warpgroups() && p.tile_counter.present() && sm90::tma_can_address(p.q) &&
         sm90::tma_can_address(p.k) && sm90::tma_can_address(p.v);
}

}  // namespace

std::pair<int, int> Backend::workspace_shape(int queries, int dim, int value_dim) {
  return {round_up(queries, Workspace::kRowPadding),
          Workspace::kTermColumns + dim_bucket(dim, value_dim)};
}

void Backend::run(const AttentionParams& p) const {
  require_fusable(*this, p, p.out);
  if (p.row_state.present() && p.row_state.column_stride != 4) {
    throw std::invalid_argument("row_state must have dense rows");
  }
  (takes_sm90(*this, p) ? sm90::launch_forward : sm80::launch_forward)(*this, p);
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
  require_fusable(*this, p, p.out);
  require_chunked({p.grad_out, p.grad_q, p.grad_k, p.grad_v});
  require_workspace(p);
  const bool hopper = takes_sm90(*this, p) && sm90::tma_can_address(p.grad_out);
  launch_prepare_rows(*this, p);
  (hopper ? sm90::launch_backward : sm80::launch_backward)(*this, p);
  launch_write_grad_q(*this, p, hopper);
}

}  // namespace attnhead::cuda
