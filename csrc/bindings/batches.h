// Kernels know one batch dimension, and callers may have any number.
#pragma once

#include <functional>

#include "bindings/dlpack_tensor.h"

namespace attnhead::bindings {

// Merges batch dimensions wherever every argument's strides allow, and leaves the longest one to
// the kernel. For each index of the others, points the tensors there and calls `launch`.
// Nothing is copied, so a mask broadcast over any of the dimensions stays as small as it is.
void for_each_batch_slice(const std::vector<const Argument*>& arguments,
                          const std::function<void()>& launch);

}  // namespace attnhead::bindings
