// Kernels know one batch dimension, and callers may have any number.
#pragma once

#include <functional>
#include <vector>

#include "bindings/dlpack_tensor.h"

namespace attnhead::bindings {

// Broadcasts the arguments' batch dimensions, merges them wherever every argument's strides allow,
// and leaves the longest one to the kernel. For each index of the others, points the tensors there
// and calls `launch`. Nothing is copied, so a broadcast mask stays as small as it is.
void for_each_batch_slice(const std::vector<Argument>& arguments,
                          const std::function<void()>& launch);

}  // namespace attnhead::bindings
