// Fused attention, backward. With P the pattern and delta = rowsum(dO * O):
//   dS = P * (dO V^T - delta),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
// A block owns one tile of keys and keeps its dK and dV in registers. It walks over the queries
// that see them, in every head of the group, and adds its part of dQ to the workspace.
#include "cuda/sm80/backward_workspace.cuh"
#include "cuda/tile/multiply.cuh"

namespace attnhead::cuda::sm80 {
namespace {

template <typename V, int Queries, int Keys, int Warps>
struct BackwardTiles {
  static constexpr int kQueries = Queries, kKeys = Keys, kThreads = Warps * kWarpSize;
  static_assert(Workspace::kRowPadding % Queries == 0);

  // Warps take 32 rows each, unless that leaves them fewer than 16 columns.
  static constexpr int warps_across(int rows, int columns) {
    return std::min(Warps / (rows / 32), columns / 16);
  }
  template <int Rows, int Columns, int Across = warps_across(Rows, Columns)>
  using Sums = RegisterTile<Rows, Columns, Warps / Across, Across>;

  using Scores = Sums<Queries, Keys>;
  using PerKey = Sums<Keys, V::kDim>;
  using PerQuery = Sums<Queries, V::kDim>;

  struct Shared {
    SharedTile<typename V::Element, Keys, V::kDim> k, v;  // at the end, dK and dV
    SharedTile<typename V::Element, Queries, V::kDim> q, grad_out;
    SharedTile<typename V::Element, Queries, Keys> pattern, grad_scores;
    RowTerms terms[Queries];
    typename V::Score::template Shared<Warps> for_mask;
  };
};

// Roomy tiles take up to 149 KB of shared memory. Compact ones fit the 99 KB of sm_86 and sm_89.
template <typename V>
using RoomyTiles = BackwardTiles<V, 64, V::kDim <= 128 ? 128 : 64, 8>;
template <typename V>
using CompactTiles = std::conditional_t<
    V::kDim == 64, RoomyTiles<V>,
    std::conditional_t<V::kDim == 128, BackwardTiles<V, 64, 64, 8>, BackwardTiles<V, 32, 32, 4>>>;

template <typename Tiles>
__device__ __forceinline__ void start_query_loads(typename Tiles::Shared& shared,
                                                  const AttentionBackwardParams& p, int batch,
                                                  int head, int query) {
  start_load<Tiles::kThreads>(shared.q, p.q.matrix(batch, head), query);
  start_load<Tiles::kThreads>(shared.grad_out, p.grad_out.matrix(batch, head), query);
  if (threadIdx.x < Tiles::kQueries) {
    const RowTerms* terms = Workspace(p.workspace.matrix(batch, head)).terms(query + threadIdx.x);
    ptx::copy_async(ptx::shared_address(shared.terms + threadIdx.x), terms, true);
  }
}

// Leaves P and dS in shared memory.
template <typename V, typename Tiles>
__device__ __forceinline__ void score_gradients(typename Tiles::Shared& shared,
                                                const AttentionBackwardParams& p, int batch,
                                                int head, int query, Range keys) {
  using Scores = typename Tiles::Scores;
  Scores pattern;
  multiply_onto(pattern, operand(shared.q), transposed(shared.k));
  V::Score::apply(pattern, shared.for_mask, p, batch, head, {query, query + Tiles::kQueries}, keys);
  const RowTerms* terms = shared.terms + Scores::row(0);
  pattern.for_each([&](float& score, int i, int) {
    const RowTerms& row = terms[Scores::row_step(i)];
    score = V::Score::exp(score - row.shift) * row.normalizer;
  });
  pattern.round_into(shared.pattern);

  Scores grad;
  multiply_onto(grad, operand(shared.grad_out), transposed(shared.v));
  grad.for_each([&](float& value, int i, int j) {
    value = pattern.values[i][j] * (value - terms[Scores::row_step(i)].delta);
  });
  grad.round_into(shared.grad_scores);
}

template <int Dim, typename Tile>
__device__ __forceinline__ void add_to_grad_q(Tile& part, Workspace workspace, int query) {
  float* first = workspace.grad_q(query + Tile::row(0), Tile::column(0), Dim);
  part.for_each([=](float value, int i, int j) {
    atomicAdd(first + Workspace::grad_q_step(Tile::row_step(i), Tile::column_step(j), Dim), value);
  });
}

template <typename V, typename Tiles>
__global__ __launch_bounds__(Tiles::kThreads,
                             1) void fused_backward(const AttentionBackwardParams p) {
  if constexpr (ptx::kHasTensorCores) {
    constexpr int kThreads = Tiles::kThreads, kQueries = Tiles::kQueries;
    auto& shared = dynamic_shared<typename Tiles::Shared>();
    const RowTile block(p.k, Tiles::kKeys);
    const Range keys{block.first_row, block.first_row + Tiles::kKeys};
    const Range seeing = p.visible.queries_seeing(keys);
    const int first_query = seeing.begin / kQueries * kQueries;
    const int group = p.q.heads / p.k.heads;
    int head = block.head * group, query = first_query;
    const int end_head = seeing.empty() ? head : head + group;

    typename Tiles::PerKey grad_k, grad_v;
    start_load<kThreads>(shared.k, block.of(p.k), keys.begin);
    start_load<kThreads>(shared.v, block.of(p.v), keys.begin);
    if (head < end_head) start_query_loads<Tiles>(shared, p, block.batch, head, query);

    while (head < end_head) {
      finish_loads();
      score_gradients<V, Tiles>(shared, p, block.batch, head, query, keys);
      __syncthreads();
      multiply_onto(grad_v, transposed(shared.pattern), operand(shared.grad_out));
      multiply_onto(grad_k, transposed(shared.grad_scores), operand(shared.q));
      __syncthreads();

      // The next tile of queries loads while dQ is computed and added.
      const bool head_done = query + kQueries >= seeing.end;
      const int next_head = head + head_done;
      const int next_query = head_done ? first_query : query + kQueries;
      if (next_head < end_head) {
        start_query_loads<Tiles>(shared, p, block.batch, next_head, next_query);
      }
      typename Tiles::PerQuery grad_q;
      multiply_onto(grad_q, operand(shared.grad_scores), operand(shared.k));
      add_to_grad_q<V::kDim>(grad_q, Workspace(p.workspace.matrix(block.batch, head)), query);
      head = next_head, query = next_query;
    }

    finish_loads();
    grad_k.scale(p.scale);
    grad_k.round_into(shared.k);
    grad_v.round_into(shared.v);
    __syncthreads();
    store<kThreads>(shared.k, block.of(p.grad_k), keys.begin);
    store<kThreads>(shared.v, block.of(p.grad_v), keys.begin);
  }
}

template <typename V, typename Tiles>
void launch_backward(const Backend& backend, const AttentionBackwardParams& p) {
  using T = typename V::Element;
  const int64_t row_blocks = row_tile_count(p.q, kQueriesPerBlock);
  launch(backend, prepare_rows<T>, row_blocks, kRowKernelThreads, 0, p);
  launch(backend, fused_backward<V, Tiles>, row_tile_count(p.k, Tiles::kKeys), Tiles::kThreads,
         sizeof(typename Tiles::Shared), p);
  launch(backend, write_grad_q<T>, row_blocks, kRowKernelThreads, 0, p);
}

void require_workspace(const AttentionBackwardParams& p) {
  const auto [rows, columns] = Backend::workspace_shape(p.q.rows, p.q.columns, p.v.columns);
  const Tensor& given = p.workspace;
  if (given.dtype != DType::kFloat32 || given.heads != p.q.heads || given.rows != rows ||
      given.columns != columns || given.column_stride != 4 || given.row_stride != 4 * columns) {
    throw std::invalid_argument("workspace must be contiguous float32 of workspace_shape");
  }
}

}  // namespace
}  // namespace attnhead::cuda::sm80

namespace attnhead::cuda {

std::pair<int, int> Backend::workspace_shape(int queries, int dim, int value_dim) {
  return {round_up(queries, sm80::Workspace::kRowPadding),
          sm80::Workspace::kTermColumns + sm80::dim_bucket(dim, value_dim)};
}

void Backend::run(const AttentionBackwardParams& p) const {
  sm80::require_workspace(p);
  sm80::require_chunked({p.grad_out, p.grad_q, p.grad_k, p.grad_v});
  sm80::with_variant(*this, p, [&](auto variant) {
    using V = decltype(variant);
    static_assert(sizeof(typename sm80::CompactTiles<V>::Shared) <= 99 * 1024);
    if (int{sizeof(typename sm80::RoomyTiles<V>::Shared)} <= shared_bytes_per_block()) {
      sm80::launch_backward<V, sm80::RoomyTiles<V>>(*this, p);
    } else {
      sm80::launch_backward<V, sm80::CompactTiles<V>>(*this, p);
    }
  });
}

}  // namespace attnhead::cuda
