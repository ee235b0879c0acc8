// Fused attention, backward. With P the pattern and delta = rowsum(dO * O) - dlse:
//   dS = P * (dO V^T - delta),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
// A block owns one tile of keys and keeps its dK and dV in registers. It walks over the queries
// that see them, in every head of the group, and adds its part of dQ to the workspace.
#include "cuda/sm80/backward_workspace.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/multiply.cuh"

namespace attnhead::cuda::sm80 {
namespace {

struct BackwardHead : Head<float> {
  Matrix grad_out, grad_mask;
  Workspace workspace;
  int first_row;  // of the sequence's queries, in the workspace

  __device__ BackwardHead(const AttentionBackwardParams& p, const Sequence& sequence, int head)
      : Head(p, sequence, head),
        grad_out(sequence.per_query(p.grad_out, head)),
        grad_mask(p.grad_mask.matrix(sequence.batch, head)),
        workspace(p.workspace.matrix(sequence.batch, head)),
        first_row(sequence.query_rows.begin) {}
};

template <typename V, int Queries, int Keys, int Warps>
struct BackwardTiles {
  static constexpr int kQueries = Queries, kKeys = Keys, kThreads = Warps * kWarpSize;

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
    Place place;
    BackwardHead head;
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
__device__ __forceinline__ void start_query_loads(typename Tiles::Shared& shared, int query) {
  const BackwardHead& head = shared.head;
  if (query == head.kNone) return;
  start_load<Tiles::kThreads>(shared.q, head.q, query);
  start_load<Tiles::kThreads>(shared.grad_out, head.grad_out, query);
  if (const int row = ptx::fresh_thread_index(); row < Tiles::kQueries) {
    ptx::copy_async(ptx::shared_address(shared.terms + row),
                    head.workspace.terms(head.first_row + query + row), query + row < head.q.rows);
  }
}

template <typename Tile>
__device__ __forceinline__ void add_to_grad_mask(Tile& grad, const BackwardHead& head, int query,
                                                 int key) {
  const Matrix own = head.grad_mask.block({query + Tile::row(0), head.q.rows},
                                          {key + Tile::column(0), head.k.rows});
  grad.for_each([&](float value, int i, int j) {
    const int row = Tile::row_step(i), column = Tile::column_step(j);
    if (row < own.rows && column < own.columns) ptx::add_to(&own.at<float>(row, column), value);
  });
}

// Leaves P, after dropout, and dS in shared memory.
template <typename V, typename Tiles>
__device__ __forceinline__ void score_gradients(typename Tiles::Shared& shared,
                                                const AttentionBackwardParams& p, int query) {
  using T = typename V::Element;
  using Scores = typename Tiles::Scores;
  const BackwardHead& head = shared.head;
  const int key = shared.place.rows.begin;
  Scores pattern;
  multiply_onto(pattern, operand(shared.q), transposed(shared.k));
  // Soft-capping's derivatives wait in the place of dS, for want of registers.
  V::Score::apply(pattern, shared.for_mask, p, head, {query, query + Tiles::kQueries}, key, [&] {
    pattern.for_each_pair(shared.grad_scores, [](float first, float second, unsigned& pair) {
      pair = ptx::pack_pair<T>(cap_derivative(first), cap_derivative(second));
    });
  });
  const RowTerms* terms = shared.terms + Scores::row(0);
  pattern.for_each([&](float& score, int i, int) {
    const RowTerms& row = terms[Scores::row_step(i)];
    // A bias can make a padding row's scores so large that their weight would be inf * 0.
    const float shift = V::kGeneral && row.normalizer == 0 ? INFINITY : row.shift;
    score = V::Score::exp(score - shift) * row.normalizer;
  });

  Scores grad;
  if constexpr (V::kGeneral) {
    const KeptWeights<Scores> kept(p, head.dropout, query, key);
    Scores dropped = pattern;
    kept.drop(dropped);
    dropped.round_into(shared.pattern);
    multiply_onto(grad, operand(shared.grad_out), transposed(shared.v));
    kept.drop(grad);
    grad.scale(p.dropout_factor);
  } else {
    pattern.round_into(shared.pattern);
    multiply_onto(grad, operand(shared.grad_out), transposed(shared.v));
  }
  grad.for_each([&](float& value, int i, int j) {
    value = pattern.values[i][j] * (value - terms[Scores::row_step(i)].delta);
  });
  if (V::kGeneral && p.grad_mask.present()) add_to_grad_mask(grad, head, query, key);
  if (V::kGeneral && p.softcap != 0) {
    grad.for_each_pair(shared.grad_scores, [](float& first, float& second, unsigned pair) {
      first *= widen_half<T>(pair, 0), second *= widen_half<T>(pair, 1);
    });
  }
  grad.round_into(shared.grad_scores);
}

template <int Dim, typename Tile>
__device__ __forceinline__ void add_to_grad_q(Tile& part, const BackwardHead& head, int query) {
  const int rows = head.q.rows - query - Tile::row(0);
  float* first = head.workspace.grad_q(head.first_row + query + Tile::row(0), Tile::column(0), Dim);
  part.for_each([=](float value, int i, int j) {
    if (Tile::row_step(i) >= rows) return;
    ptx::add_to(first + Workspace::grad_q_step(Tile::row_step(i), Tile::column_step(j), Dim),
                value);
  });
}

template <typename V, typename Tiles>
__global__ __launch_bounds__(Tiles::kThreads,
                             1) void fused_backward(const AttentionBackwardParams p) {
  if constexpr (ptx::kHasTensorCores) {
    constexpr int kThreads = Tiles::kThreads, kQueries = Tiles::kQueries;
    auto& shared = dynamic_shared<typename Tiles::Shared>();
    const Place& place = broadcast(
        shared.place, [&] { return TileGrid(p, TileGrid::kKeys, Tiles::kKeys)[blockIdx.x]; });
    if (place.rows.empty()) return;
    const auto own = [&](const Tensor& x) { return place.sequence.per_key(x, place.head); };
    const auto next_queries = [&](int query) {
      return shared.head.template next_queries<V::kGeneral>(place.rows, query, kQueries);
    };

    typename Tiles::PerKey grad_k, grad_v;
    start_load<kThreads>(shared.k, own(p.k), place.rows.begin);
    start_load<kThreads>(shared.v, own(p.v), place.rows.begin);
    ATTNHEAD_ROLLED
    for (int member = 0; member < group_size(p); ++member) {
      const BackwardHead& head = broadcast(shared.head, [&] {
        return BackwardHead(p, place.sequence, place.head * group_size(p) + member);
      });
      int query = next_queries(0);
      start_query_loads<Tiles>(shared, query);

      for (int next; query != head.kNone; query = next) {
        finish_loads();
        score_gradients<V, Tiles>(shared, p, query);
        __syncthreads();
        multiply_onto(grad_v, transposed(shared.pattern), operand(shared.grad_out));
        multiply_onto(grad_k, transposed(shared.grad_scores), operand(shared.q));
        next = next_queries(query + kQueries);
        __syncthreads();

        // The next tile of queries loads while dQ is computed and added.
        start_query_loads<Tiles>(shared, next);
        typename Tiles::PerQuery grad_q;
        multiply_onto(grad_q, operand(shared.grad_scores), operand(shared.k));
        add_to_grad_q<V::kDim>(grad_q, head, query);
      }
      finish_loads();  // K and V are still on their way if the loop never ran
    }

    grad_k.scale(p.scale);
    if constexpr (V::kGeneral) grad_v.scale(p.dropout_factor);
    grad_k.round_into(shared.k);
    grad_v.round_into(shared.v);
    __syncthreads();
    store<kThreads>(shared.k, own(p.grad_k), place.rows.begin);
    store<kThreads>(shared.v, own(p.grad_v), place.rows.begin);
  }
}

template <typename V, typename Tiles>
void launch_backward(const Backend& backend, const AttentionBackwardParams& p) {
  using T = typename V::Element;
  // The small kernels take a packed call's rows as they lie.
  AttentionBackwardParams by_row = p;
  if (p.query_spans.present()) by_row.q.batches = 1;
  const int64_t row_blocks = row_tile_count(by_row.q, kQueriesPerBlock);
  launch(backend, prepare_rows<T>, row_blocks, kRowKernelThreads, 0, by_row);
  launch(backend, fused_backward<V, Tiles>, TileGrid(p, TileGrid::kKeys, Tiles::kKeys).count(),
         Tiles::kThreads, sizeof(typename Tiles::Shared), p);
  launch(backend, write_grad_q<T>, row_blocks, kRowKernelThreads, 0, by_row);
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
  sm80::require_chunked({p.out, p.grad_out, p.grad_q, p.grad_k, p.grad_v});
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
