#include "cuda/sm80/backward.cuh"

namespace attnhead::cuda::sm80 {

template struct Backward<float>;

}  // namespace attnhead::cuda::sm80
