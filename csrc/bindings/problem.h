// Reading what all the attention kernels share.
#pragma once

#include <optional>

#include "bindings/buffer.h"
#include "bindings/call.h"
#include "common/decode_task.h"

namespace attnhead::bindings {

struct Inputs {
  Argument q, k, v, mask;  // of pages, k and v are the first; of a sparse mask, its cells
};

// `problem` is a Problem of attnhead_ext/spec. A test holds this to reading all of its fields.
Inputs read_problem(Call& call, Problem& p, Fields problem);

// For a call with none of a Problem's other tensors. `mask` may be null.
Inputs read_ordinary(Call& call, Problem& p, const DLTensor& q, const DLTensor& k,
                     const DLTensor& v, const DLTensor* mask);

// For every kernel but those that infer.
inline void require_dense_and_even(const Problem& p) {
  if (p.is_paged() || p.group_ends != 0 || p.kv_starts.present()) {
    throw std::invalid_argument("this kernel takes no page_table, group_ends or kv_starts");
  }
}

// A call of a kernel whose parameters start with a Problem. It owns the kernel's small buffers.
template <typename Backend, typename Params>
class ProblemCall : public Call {
 public:
  ProblemCall(const Backend& backend, Handle problem)
      : backend(backend),
        inputs(read_problem(*this, p, Fields(problem))),
        q_(Fields(problem)["q"].value) {}

  // read(call, p) returns the inputs.
  template <typename Read>
  ProblemCall(const Backend& backend, Handle q, Read read)
      : backend(backend), inputs(read(*this, p)), q_(q) {}

  // Makes the summary of any mask, and returns its tensor on a GPU. See common/mask_summary.h.
  Handle summarize_mask(bool runs_down = false) {
    if (!p.mask.present()) return Py_None;
    DLTensor stored = inputs.mask.source();
    Sizes sizes(stored.shape, stored.ndim);
    for (int dim = 0; dim < stored.ndim; ++dim) {  // so that nothing is read twice
      if (stored.strides[dim] == 0) sizes[dim] = std::min<int64_t>(sizes[dim], 1);
    }
    stored.shape = sizes.data();
    Sizes cells = sizes;
    if (!has_sparse_mask(p)) {
      cells[-2] = ceil_div<int64_t>(cells[-2], kCellQueries);
      cells[-1] = ceil_div<int64_t>(cells[-1], kCellKeys);
    }
    summary_.emplace(Backend::kIsHost, q_, cells, DType::kInt32);

    Call call;
    MaskSummaryParams made{};
    made.runs_down = runs_down;
    call.add("mask", &stored, made.mask);
    call.add("summary", summary_->description(), made.summary);
    if (!is_empty(made.summary)) call.launch(backend, made);
    use_summary(summary_->description());
    return summary_->tensor();
  }

  void use_summary(const DLTensor* summary) {
    add("mask_summary", summary, p.mask_summary)
        .broadcast_to(p.q.heads, ceil_div(p.q.rows, kCellQueries), ceil_div(p.k.rows, kCellKeys))
        .require_dtype({DType::kInt32})
        .require(p.mask_summary.present() == p.mask.present(), "come with the mask");
  }

  // For decoding. With one split, the CPU has nothing to join.
  void split_keys() {
    const int64_t tasks = inputs.q.batch_count() * DecodeTask::row_tiles(p);
    p.splits = backend.decode_splits(p, std::max<int64_t>(tasks, 1));
    if (Backend::kIsHost && p.splits == 1) return;
    Sizes sizes(inputs.q.source().shape, inputs.q.source().ndim);
    sizes[-2] *= p.splits, sizes[-1] = p.v.columns + 2;
    workspace_.emplace(Backend::kIsHost, q_, sizes, arithmetic_dtype(p.q.dtype));
    add("partials", workspace_->description(), p.partials);
  }

  // For the Hopper kernels. Zeroing it also binds the device's context to this thread, which the
  // driver needs before it encodes a tensor map.
  void count_tiles() {
    workspace_.emplace(false, q_, Sizes{1}, DType::kInt32).tensor().attr("zero_")();
    add("tile_counter", workspace_->description(), p.tile_counter, Dims::kRows);
  }

  template <typename As = void>
  void launch() const {
    Call::launch<As>(backend, p);
  }

  const Backend& backend;
  Params p{};
  const Inputs inputs;

 private:
  const Handle q_;
  std::optional<Buffer> summary_, workspace_;
};

}  // namespace attnhead::bindings
