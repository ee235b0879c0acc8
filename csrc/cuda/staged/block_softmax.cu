// What lies between the products, when attention runs on the staged kernels: one block of queries'
// live cells, its pattern, its statistics and its gradients. Every option is applied here.
#include "cuda/logit.cuh"
#include "cuda/staged/row.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/row_statistics.cuh"

namespace attnhead::cuda {
namespace {

// A warp owns a row of cells.
__global__ __launch_bounds__(kRowThreads) void find_live_cells(const BlockParams p) {
  const RowTile block(p.live, kRowWarps);
  const int row = block.first_row + threadIdx.x / kWarpSize, group = p.q.heads / p.live.heads;
  if (row >= p.live.rows) return;
  const Sequence sequence(p, block.batch);
  const LiveTiles live(p, sequence, {block.head * group, (block.head + 1) * group});
  const int first = p.first_query + row * kLiveCell;
  const Range queries{first, smaller(first + kLiveCell, p.q.rows)};
  for (int cell = threadIdx.x % kWarpSize; cell < p.live.columns; cell += kWarpSize) {
    const Range keys = tile_at(cell, kLiveCell, sequence.keys());
    const bool is_live =
        live.next_keys(queries, cell * kLiveCell, kLiveCell, kMaxLength) == cell * kLiveCell;
    block.of(p.live).at<uint8_t>(row, cell) = is_live ? keys.size() : 0;
  }
}

// One query of the block.
template <typename T>
class BlockRow {
 public:
  using A = Arithmetic<T>;

  __device__ BlockRow(const BlockWeightsParams& p, const RowTile& block, int row)
      : end(p.k.rows),
        p_(p),
        block_(block),
        row_(row),
        live_(p.live.shared_matrix(block.batch, block.head, p.q.heads)),
        query_(Query<A>::of(p, Sequence(p, block.batch), block.head, p.first_query + row)),
        dropout_(p, block.batch, block.head) {}

  const int end;
  __device__ bool has_run(int cell) const { return live_.at<uint8_t>(row_ / kLiveCell, cell); }

  template <typename Element>
  __device__ Element& at(const Tensor& tensor, int key = 0) const {
    return block_.of(tensor).template at<Element>(row_, key);
  }

  __device__ bool sees(int key) const { return query_.seen.contains(key); }
  __device__ bool keeps(int key) const {
    return !p_.seeds.present() || kept_from(dropout_, p_.first_query + row_, key) & 1;
  }

  __device__ auto logits() const {
    return [this](int key) {
      return logit<T>(p_, query_, key, sees(key) ? at<A>(p_.scores, key) : 0);
    };
  }

  __device__ A derivative(int key) const {
    return logit_derivative<T>(p_, query_, key, at<A>(p_.scores, key));
  }

  __device__ FinishedRow<A> sums() const {
    return sum_row(*this, logits(), sink_of<A>(p_, block_.batch, block_.head));
  }

  template <typename Action>
  __device__ __forceinline__ void for_each(FinishedRow<A> sums, Action action) const {
    for_each_weight(*this, logits(), sums, action);
  }

 private:
  const BlockWeightsParams& p_;
  const RowTile block_;
  const int row_;
  const Matrix live_;
  const Query<A> query_;
  const Dropout dropout_;
};

template <typename T>
__global__ __launch_bounds__(kRowThreads) void block_weights(const BlockWeightsParams p) {
  using A = Arithmetic<T>;
  const RowTile block(p.scores, kRowWarps);
  const int index = block.first_row + threadIdx.x / kWarpSize;
  if (index >= p.scores.rows) return;
  const BlockRow<T> row(p, block, index);
  const FinishedRow<A> sums = row.sums();
  row.for_each(sums, [&](int key, A weight) {
    row.template at<T>(p.pattern, key) = narrow<T>(weight * row.keeps(key));
  });
  if (p.lse.present() && threadIdx.x % kWarpSize == 0) {
    row.template at<A>(p.lse) = sums.shift + log(sums.sum);
  }
}

template <typename T>
__global__ __launch_bounds__(kRowThreads) void block_statistics(const BlockStatisticsParams p) {
  using A = Arithmetic<T>;
  const RowTile block(p.scores, kRowWarps);
  const int index = block.first_row + threadIdx.x / kWarpSize;
  if (index >= p.scores.rows) return;
  const BlockRow<T> row(p, block, index);
  const QueryStatistics results(p, Sequence(p, block.batch), block.head, p.first_query + index);
  const int target = results.target();
  const auto power = [](A x) { return exp(x); };

  RowSums<A> sums;
  for_each_run<A>(row, row.logits(), [&](int key, const A(&run)[kLoadsInFlight]) {
    add_logits(sums, run, key, [](int i) { return i * kWarpSize; }, target, power);
  });
  join_lanes<kWarpSize>(sums, power);
  const A factor = results.finish(sums, sink_of<A>(p, block.batch, block.head),
                                  /*writes=*/threadIdx.x % kWarpSize == 0);
  if (!p.pattern.present()) return;
  row.for_each({softmax_shift(sums.max), 1}, [&](int key, A weight) {
    row.template at<A>(p.pattern, key) = weighed(weight, factor);
  });
}

template <typename T>
__global__ __launch_bounds__(kRowThreads) void block_gradients(const BlockGradientsParams p) {
  using A = Arithmetic<T>;
  const RowTile block(p.scores, kRowWarps);
  const int index = block.first_row + threadIdx.x / kWarpSize;
  if (index >= p.scores.rows) return;
  const BlockRow<T> row(p, block, index);
  const FinishedRow<A> sums = row.sums();
  const auto grad_weight = [&](int key, bool kept) -> A {
    return kept && row.sees(key) ? row.template at<A>(p.grad_pattern, key) : 0;
  };

  A dot = 0;
  row.for_each(sums, [&](int key, A weight) { dot += weight * grad_weight(key, row.keeps(key)); });
  const A grad_lse = p.grad_lse.present() ? row.template at<A>(p.grad_lse) : 0;
  const A delta = row_delta(sum_over_lanes<kWarpSize>(dot), grad_lse, sums.sum);

  row.for_each(sums, [&](int key, A weight) {
    const bool kept = row.keeps(key), seen = row.sees(key);
    A grad = seen ? logit_gradient(weight, grad_weight(key, kept), delta) : 0;
    if (p.grad_logits.present()) row.template at<A>(p.grad_logits, key) = grad;
    if (TransformSteps(p).has_curve && seen) grad *= row.derivative(key);
    row.template at<T>(p.pattern, key) = narrow<T>(seen && kept ? weight : 0);
    row.template at<T>(p.grad_scores, key) = narrow<T>(grad);
  });
}

}  // namespace

void Backend::run(const BlockParams& p) const { launch_rows(*this, find_live_cells, p.live, p); }

void Backend::run(const BlockWeightsParams& p) const {
  with_float_type(p.q.dtype, [&](auto type) {
    launch_rows(*this, block_weights<decltype(type)>, p.scores, p);
  });
}

void Backend::run(const BlockStatisticsParams& p) const {
  with_float_type(p.q.dtype, [&](auto type) {
    launch_rows(*this, block_statistics<decltype(type)>, p.scores, p);
  });
}

void Backend::run(const BlockGradientsParams& p) const {
  with_float_type(p.q.dtype, [&](auto type) {
    launch_rows(*this, block_gradients<decltype(type)>, p.scores, p);
  });
}

}  // namespace attnhead::cuda
