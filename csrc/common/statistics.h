// From the sums over one query's keys to its statistics.
#pragma once

#include "common/head.h"
#include "common/score.h"

namespace attnhead {
namespace {  // each CPU instruction set compiles a copy of its own

// With d = logit - max for each key.
template <typename A>
struct RowSums {
  A max = -INFINITY;
  A sum = 0;             // of e^d
  A weighted = 0;        // of d e^d
  A target = -INFINITY;  // the target key's logit
  int argmax = -1;
};

// e^d is zero long before this, in any unit and dtype. A bounded d keeps 0 * -inf out of
// `weighted`.
constexpr int kLowestDifference = -10000;

// Brings the sums to a maximum that is -`drop` larger. `shrink` is e^drop.
template <typename Real>
ATTNHEAD_INLINE void shift_sums(Real& sum, Real& weighted, Real drop, Real shrink) {
  weighted = shrink * (weighted + sum * (drop < kLowestDifference ? Real{} : drop));
  sum *= shrink;
}

// A weight's part in its key's mass. A query that is not counted adds nothing, even if it is NaN.
template <typename Real>
ATTNHEAD_INLINE Real weighed(Real weight, Real factor) {
  return factor == 0 ? Real{} : weight * factor;
}

// One query's place in the statistics.
class QueryStatistics {
 public:
  ATTNHEAD_INLINE QueryStatistics(const Statistics& p, const Sequence& sequence, int head,
                                  int query)
      : p_(p), batch_(sequence.batch), head_(head), row_(sequence.query_rows.begin + query) {}

  // -1 for none.
  ATTNHEAD_INLINE int target() const {
    return p_.targets.present() ? clamp(at<int64_t>(p_.targets), -1, 2 * kMaxLength) : -1;
  }

  // `sums` are in nats. Returns the factor that makes e^d a key's mass.
  template <typename A>
  ATTNHEAD_INLINE A finish(const RowSums<A>& sums, A sink, bool writes = true) const {
    const auto exp = [](A x) { return std::exp(x); };
    const A normalizer = sink == -INFINITY ? softmax_normalizer(sums.sum)
                                           : finish_row(sums.max, sums.sum, sink, exp).normalizer;
    if (writes && p_.entropy.present()) {
      const A total = normalizer == 0 ? 0 : sums.weighted + sums.sum * std::log(normalizer);
      at<A>(p_.entropy) = 0 - normalizer * total;
    }
    if (writes && p_.target_mass.present()) {
      at<A>(p_.target_mass) = normalizer * exp(sums.target - softmax_shift(sums.max));
    }
    const bool is_nan = sums.sum != sums.sum;  // which a maximum passes over
    if (writes && p_.max_logit.present()) at<A>(p_.max_logit) = is_nan ? sums.sum : sums.max;
    if (writes && p_.argmax.present()) at<int64_t>(p_.argmax) = is_nan ? -1 : sums.argmax;
    return !p_.counted.present() || at<uint8_t>(p_.counted) ? normalizer : 0;
  }

 private:
  template <typename T>
  ATTNHEAD_INLINE T& at(const Tensor& tensor) const {
    return tensor.matrix(batch_, head_).at<T>(row_, 0);
  }

  const Statistics& p_;
  const int64_t batch_;
  const int head_, row_;
};

}  // namespace
}  // namespace attnhead
