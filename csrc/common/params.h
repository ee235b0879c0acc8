// What each kernel is given. The bindings have checked that shapes and dtypes agree as written
// here, and that there is something to write. Shapes omit the leading [batches].
//
// T is the input dtype and A its arithmetic dtype. A mask is absent, bool, T or float32.
#pragma once

#include "common/tensor.h"
#include "common/visible.h"

namespace attnhead {

constexpr int kMaxHeadDim = 1024;

// out = scale * left @ right, for each of `heads`. An operand with fewer heads is shared by a
// group of them; an `out` with fewer gets the group's sum.
struct ProductParams {
  Tensor left;   // T [., rows, depth]
  Tensor right;  // T [., depth, columns]
  Tensor out;    // T or A [., rows, columns]
  int heads;
  double scale;
  bool accumulate;  // add to `out`, which is then A
};

// All tensors are [heads, queries, keys].
struct SoftmaxParams {
  Tensor scores;  // T or A
  Tensor mask;
  Tensor pattern;  // T
  Visible visible;
};

// All tensors are [heads, queries, keys].
struct SoftmaxBackwardParams {
  Tensor pattern;       // T
  Tensor grad_pattern;  // T or A
  Tensor grad_scores;   // T
};

struct AttentionParams {
  Tensor q;     // T [heads, queries, dim]
  Tensor k;     // T [kv heads, keys, dim]
  Tensor v;     // T [kv heads, keys, value dim]
  Tensor mask;  // [heads, queries, keys]
  Tensor out;   // T [heads, queries, value dim]
  // A [heads, queries, 2]: each row's shift and sum, in units that only the matching backward
  // kernel knows. One rounded lse would lose the sum when scores are huge.
  Tensor row_state;
  Visible visible;
  double scale;
};

// The CPU writes gradients of dtype A. CUDA writes them as T, and uses `workspace`.
struct AttentionBackwardParams : AttentionParams {
  Tensor grad_out, grad_q, grad_k, grad_v;
  Tensor workspace;
};

}  // namespace attnhead
