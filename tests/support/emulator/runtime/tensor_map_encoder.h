// A stand-in for cuTensorMapEncodeTiled, with the limits that cuda.h states for it.
#pragma once

#include <cuda.h>

namespace emulator {

// Where the driver would return an error code, this fails with the reason.
CUresult encode_tensor_map(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank,
                           void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* element_strides,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill);

}  // namespace emulator
