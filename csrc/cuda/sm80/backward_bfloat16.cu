#include "cuda/sm80/backward.cuh"

namespace attnhead::cuda::sm80 {

template struct Backward<BFloat16>;

}  // namespace attnhead::cuda::sm80
