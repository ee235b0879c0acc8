// Attention over pages without tensor cores, for every GPU, dtype, dim and stride. A block is one
// DecodeTask. A warp takes one of its rows at a time, and adds up the output in its partial result.
#include "common/decode_task.h"
#include "cuda/fused/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/logit.cuh"
#include "cuda/tile/reduce.cuh"

namespace attnhead::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

template <typename T>
__device__ __forceinline__ Arithmetic<T> element(const KvRun& run, int row, int column) {
  if (!run.scales.present()) return widen(run.tokens.at<T>(row, column));
  return run.tokens.at<int8_t>(row, column) * Arithmetic<T>(run.scales.at<float>(row, 0));
}

// Each of the first lanes gets the product of q with one of the run's keys.
template <typename T, typename A = Arithmetic<T>>
__device__ __forceinline__ A dot_products(const Matrix& q, const KvRun& k, int lane) {
  A own = 0;
  for (int row = 0; row < k.tokens.rows; ++row) {
    A sum = 0;
    for (int column = lane; column < q.columns; column += kWarpSize) {
      sum += widen(q.at<T>(0, column)) * element<T>(k, row, column);
    }
    sum = sum_over_lanes<kWarpSize>(sum);
    if (lane == row) own = sum;
  }
  return own;
}

// out = shrink * out + weights @ v, where each of the first lanes has one weight.
template <typename T, typename A>
__device__ __forceinline__ void add_values(const Matrix& out, A shrink, A weight, const KvRun& v,
                                           int lane) {
  for (int column = lane; column - lane < v.tokens.columns; column += kWarpSize) {
    const bool exists = column < v.tokens.columns;
    A sum = 0;
    for (int row = 0; row < v.tokens.rows; ++row) {
      sum += __shfl_sync(kAllLanes, weight, row) * (exists ? element<T>(v, row, column) : 0);
    }
    if (exists) out.at<A>(0, column) = shrink * out.at<A>(0, column) + sum;
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads) void decode_rows(const DecodeParams p) {
  using A = Arithmetic<T>;
  const DecodeTask task(p, blockIdx.x);
  const Sequence sequence = task.sequence(p);
  const LiveTiles live(p, sequence, task.heads(p));
  const KvPages k(p.k, sequence, task.kv_head), v(p.v, sequence, task.kv_head);
  const int lane = threadIdx.x % kWarpSize, dim = v.dim();

  for (int row = threadIdx.x / kWarpSize; row < task.rows.size(); row += kWarps) {
    const int head = task.head(p, row), index = task.query(p, row);
    const Matrix q = p.q.matrix(task.batch, head).slice_rows({index, index + 1});
    const Matrix out = task.partial(p, row);
    const Query<A> query = Query<A>::of(p, sequence, head, index);
    for (int column = lane; column < dim; column += kWarpSize) out.at<A>(0, column) = 0;
    A max = -INFINITY, sum = 0;
    for (int tile = task.first_keys(p, live); tile != live.kNone;
         tile = task.next_keys(p, live, tile)) {
      for (int key = tile; key < smaller(tile + kDecodeKeys, query.seen.end); key += kPageStep) {
        const Range keys{key, key + kPageStep};
        const A score = A(p.scale) * dot_products<T>(q, k.run(keys), lane);
        const A own = lane < kPageStep ? logit<T>(p, query, key + lane, score) : -INFINITY;
        const A new_max = fmax(max, max_over_lanes<kWarpSize>(own)), shift = softmax_shift(new_max);
        const A shrink = exp(max - shift), weight = exp(own - shift);
        max = new_max, sum = shrink * sum + sum_over_lanes<kWarpSize>(weight);
        add_values<T>(out, shrink, weight, v.run(keys), lane);
      }
    }
    if (lane == 0) out.at<A>(0, dim) = max, out.at<A>(0, dim + 1) = sum;
  }
}

}  // namespace

void launch_decode_rows(const Backend& backend, const DecodeParams& p) {
  with_float_type(p.q.dtype, [&](auto type) {
    launch(backend, decode_rows<decltype(type)>, DecodeTask::count(p), kThreads, 0, p);
  });
}

}  // namespace attnhead::cuda
