#include "cuda/sm80/forward.cuh"

namespace attnhead::cuda::sm80 {

template void launch_forward<KvRows>(const Backend&, const AttentionParams&);

}  // namespace attnhead::cuda::sm80
