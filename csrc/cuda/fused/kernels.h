// The launchers behind the fused entry points. dispatch.cu has checked their arguments.
#pragma once

#include "cuda/backend.h"

namespace attnhead::cuda {

// The small kernels before and after a backward kernel. See backward_workspace.cuh.
void launch_prepare_rows(const Backend& backend, const AttentionBackwardParams& p);
void launch_write_grad_q(const Backend& backend, const AttentionBackwardParams& p, bool by_fours);

namespace sm80 {
void launch_forward(const Backend& backend, const AttentionParams& p);
void launch_statistics(const Backend& backend, const StatisticsParams& p);
void launch_decode(const Backend& backend, const DecodeParams& p);
void launch_backward(const Backend& backend, const AttentionBackwardParams& p);
}  // namespace sm80

namespace sm90 {
bool tma_can_address(const Tensor& tensor);
void launch_forward(const Backend& backend, const AttentionParams& p);
void launch_backward(const Backend& backend, const AttentionBackwardParams& p);
}  // namespace sm90

}  // namespace attnhead::cuda
