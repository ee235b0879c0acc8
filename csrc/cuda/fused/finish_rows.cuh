// How the forward kernels end a tile of queries.
#pragma once

#include "common/score.h"
#include "common/sequence.h"

namespace attnhead::cuda {

// Normalizes `out`, and writes each row's lse and state.
template <typename Score, typename Softmax, typename Out>
__device__ __forceinline__ void finish_rows(const Softmax& softmax, Out& out, float sink,
                                            const AttentionParams& p, const Place& place) {
  const Matrix state = place.sequence.per_query(p.row_state, place.head);
  const Matrix lse = place.sequence.per_query(p.lse, place.head);
  const auto corner = Out::fresh_corner();
  softmax.for_each_row([&](int i, float max, float sum) {
    const auto row = finish_row(max, sum, sink / Score::kUnit, Score::exp);
#pragma unroll
    for (float& value : out.values[i]) value *= row.normalizer;
    const int query = place.rows.begin + corner.row + Out::row_step(i);
    if (query >= place.rows.end) return;
    if (state.columns > 2) {
      char* unrounded = state.address(query, 2 + corner.column);
#pragma unroll
      for (int j = 0; j < Out::kThreadColumns; ++j) {
        if (Out::column_step(j) >= state.columns - 2 - corner.column) continue;
        *reinterpret_cast<float*>(in_global_memory(unrounded + 4 * Out::column_step(j))) =
            out.values[i][j];
      }
    }
    if (corner.column != 0) return;
    if (state.present()) state.at<float>(query, 0) = row.shift, state.at<float>(query, 1) = row.sum;
    if (lse.present()) lse.at<float>(query, 0) = row.shift * Score::kUnit + logf(row.sum);
  });
}

}  // namespace attnhead::cuda
