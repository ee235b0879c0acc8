#include "cuda/sm80/backward.cuh"

namespace attnhead::cuda::sm80 {

template struct Backward<Float16>;

}  // namespace attnhead::cuda::sm80
