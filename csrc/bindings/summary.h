// Making the summary of a mask. See common/mask_summary.h.
#pragma once

#include <algorithm>
#include <optional>

#include "bindings/call.h"
#include "common/mask_summary.h"

namespace attnhead::bindings {

template <typename Backend>
void summarize(const Backend& backend, const DLTensor& mask, const DLTensor& summary) {
  Call call;
  MaskSummaryParams p{};
  call.add("mask", &mask, p.mask)
      .require_dtype(
          {DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  call.add("summary", &summary, p.summary)
      .require_shape(p.mask.heads, ceil_div(p.mask.rows, kCellQueries),
                     ceil_div(p.mask.columns, kCellKeys))
      .require_dtype({DType::kUInt8});
  if (!is_empty(p.summary)) call.launch(backend, p);
}

// The summary that goes with a call. On a GPU, Python allocates it and hands it in. On the CPU it
// is made here, in a fraction of the time that a tensor takes to allocate.
class Summary {
 public:
  template <typename Backend>
  Summary(const Backend& backend, Handle mask, Handle given) {
    if (!given.is_none()) {
      cells_ = describe(given);
    } else if (!mask.is_none() && runs_on(backend, {kDLCPU, 0})) {
      const DLTensor stored = without_expansion(describe(mask));
      cells_ = allocate_for(stored);
      summarize(backend, stored, *cells_);
    }
  }
  Summary(const Summary&) = delete;

  const DLTensor* cells() const { return cells_ ? &*cells_ : nullptr; }

 private:
  // A dimension that only repeats gets a size of 1, so that nothing is read twice.
  DLTensor without_expansion(DLTensor mask) {
    if (mask.ndim < 3) throw std::invalid_argument("mask must have enough dimensions");
    numbers_.resize(3 * mask.ndim);
    for (int dim = 0; dim < mask.ndim; ++dim) {
      numbers_[dim] = mask.strides[dim] ? mask.shape[dim] : std::min<int64_t>(mask.shape[dim], 1);
    }
    mask.shape = numbers_.data();
    return mask;
  }

  DLTensor allocate_for(const DLTensor& mask) {
    const int dims = mask.ndim;
    int64_t *shape = &numbers_[dims], *strides = &numbers_[2 * dims], count = 1;
    for (int dim = dims - 1; dim >= 0; count *= shape[dim--]) {
      const int cell = dim == dims - 1 ? kCellKeys : (dim == dims - 2 ? kCellQueries : 1);
      shape[dim] = ceil_div<int64_t>(mask.shape[dim], cell), strides[dim] = count;
    }
    memory_.resize(count);
    return {memory_.data(), mask.device, dims, {kDLUInt, 8, 1}, shape, strides, 0};
  }

  std::optional<DLTensor> cells_;
  std::vector<int64_t> numbers_;  // the mask's shape, and then the cells' shape and strides
  std::vector<uint8_t> memory_;
};

}  // namespace attnhead::bindings
