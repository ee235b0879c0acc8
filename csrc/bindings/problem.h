// Reading what all the attention kernels share.
#pragma once

#include "bindings/summary.h"

namespace attnhead::bindings {

// `problem` is a Problem of attnhead_ext/spec. A test holds this to reading all of its fields.
void read_problem(Call& call, Problem& p, Fields problem, const Summary& summary);

// For every kernel but those that infer.
inline void require_dense_and_even(const Problem& p) {
  if (p.is_paged() || p.group_ends != 0) {
    throw std::invalid_argument("this kernel takes neither a page_table nor group_ends");
  }
}

// A call of a kernel whose parameters start with a Problem.
template <typename Backend, typename Params>
class ProblemCall : public Call {
 public:
  ProblemCall(const Backend& backend, Handle problem, Handle mask_summary)
      : backend_(backend), summary_(backend, Fields(problem)["mask"].value, mask_summary) {
    read_problem(*this, p, Fields(problem), summary_);
  }

  void launch() const { Call::launch(backend_, p); }

  Params p{};

 private:
  const Backend& backend_;
  const Summary summary_;
};

}  // namespace attnhead::bindings
