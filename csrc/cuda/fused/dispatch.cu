// The fused entry points, and what they require. Python has chosen the kernel.
#include <initializer_list>

#include "cuda/fused/gradient_sums.cuh"
#include "cuda/fused/variant.cuh"

namespace attnhead::cuda {
namespace {

void require_chunked(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.rows == 0 || tensor.columns == 0) continue;
    const bool heads_are_aligned = (tensor.head_stride | tensor.batch_stride) % 16 == 0;
    if (!is_chunked(tensor, element_bytes(tensor.dtype)) || !heads_are_aligned) {
      throw std::invalid_argument("the fused kernels need rows of whole, aligned 16-byte chunks");
    }
  }
}

void require_fusable(const Backend& backend, const Problem& p, const Tensor& out = {}) {
  if (!backend.has_tensor_cores() || p.q.dtype == DType::kFloat64 ||
      larger(p.q.columns, p.v.columns) * element_bytes(p.q.dtype) > kMaxFusedRowBytes) {
    throw std::invalid_argument(
        "the fused kernels need sm_80, and dims up to 256 in 16 bits or up to 128 in float32");
  }
  require_chunked({p.q, p.k, p.v, out});
  if ((p.k.pages.stride | p.v.pages.stride) % 16 != 0) {
    throw std::invalid_argument("the fused kernels need pages that start on 16-byte boundaries");
  }
}

void require_forward(const Backend& backend, const AttentionParams& p) {
  require_fusable(backend, p, p.out);
  if (p.is_paged()) throw std::invalid_argument("on CUDA, only the decoding kernels take pages");
  if (p.row_state.present() && p.row_state.column_stride != 4) {
    throw std::invalid_argument("row_state must have dense rows");
  }
}

void require_partials(const DecodeParams& p) {
  if (!p.partials.present()) throw std::invalid_argument("partials must be a tensor");
}

void require_workspace_part(const Tensor& given, int64_t heads, std::pair<int, int> shape) {
  const auto [rows, columns] = shape;
  const bool is_dense =
      rows == 0 || (given.column_stride == 4 && (rows == 1 || given.row_stride == 4 * columns));
  if (given.dtype != DType::kFloat32 || given.heads != heads || given.rows != rows ||
      given.columns != columns || !is_dense) {
    throw std::invalid_argument("a workspace must be contiguous float32, of its splits' shapes");
  }
  require_chunked({given});
}

void require_backward(const Backend& backend, const AttentionBackwardParams& p) {
  require_fusable(backend, p, p.out);
  require_chunked({p.grad_out, p.grad_q, p.grad_k, p.grad_v});
  const Workspace& given = p.workspace;
  const Splits splits = given.splits;
  if (splits.keys < 0 || splits.heads < 1 || group_size(p) % splits.heads != 0) {
    throw std::invalid_argument("key_splits must not be negative, and head_splits divide a group");
  }
  const auto sums_of = [&](const Tensor& x) {
    return Backend::sums_shape(x.rows, p.q.columns, p.v.columns);
  };
  require_workspace_part(given.row_terms, p.q.heads, {p.q.rows, sizeof(RowTerms) / 4});
  require_workspace_part(given.q_sums, int64_t{p.q.heads} * larger(splits.keys, 1), sums_of(p.q));
  if (splits.heads == 1 && !given.k_sums.present() && !given.v_sums.present()) return;
  for (const Tensor& sums : {given.k_sums, given.v_sums}) {
    require_workspace_part(sums, p.k.heads * (splits.keys > 0 ? splits.heads : 1), sums_of(p.k));
  }
}

void require_hopper(const Backend& backend, const AttentionParams& p,
                    std::initializer_list<Tensor> loaded) {
  if (!backend.has_warpgroups() || !is_16_bit(p.q.dtype) || !p.tile_counter.present()) {
    throw std::invalid_argument("the Hopper kernels need sm_90a, 16 bits and a tile_counter");
  }
  for (const Tensor& tensor : loaded) {
    if (!sm90::tma_can_address(tensor)) {
      throw std::invalid_argument("the Hopper kernels need tensors that TMA can address");
    }
  }
}

}  // namespace

std::pair<int, int> Backend::sums_shape(int rows, int dim, int value_dim) {
  return {round_up(rows, GradientSums::kRowPadding), dim_bucket(dim, value_dim)};
}

int Backend::backward_key_tile(int dim, int value_dim, bool is_float32, bool on_hopper) const {
  Problem p{};
  p.q.dtype = is_float32 ? DType::kFloat32 : DType::kFloat16;
  p.q.columns = dim, p.v.columns = value_dim, p.scale = 1;
  return on_hopper ? sm90::backward_key_tile(p) : sm80::backward_key_tile(*this, p);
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
  require_partials(p);
  sm80::launch_decode(*this, p);
  launch_merge_splits(*this, p);
}

void Backend::run(const WithoutTensorCores<DecodeParams>& p) const {
  require_partials(p);
  launch_decode_rows(*this, p);
  launch_merge_splits(*this, p);
}

void Backend::run(const StatisticsParams& p) const {
  require_fusable(*this, p);
  sm80::launch_statistics(*this, p);
}

void Backend::run(const AttentionBackwardParams& p) const {
  require_backward(*this, p);
  launch_prepare_rows(*this, p);
  sm80::launch_backward(*this, p);
  launch_round_sums(*this, p, SumsLayout::kBlocks);
}

void Backend::run(const OnHopper<AttentionBackwardParams>& p) const {
  require_backward(*this, p);
  require_hopper(*this, p, {p.q, p.k, p.v, p.grad_out});
  launch_prepare_rows(*this, p);
  sm90::launch_backward(*this, p);
  launch_round_sums(*this, p, SumsLayout::kPanels);
}

}  // namespace attnhead::cuda
