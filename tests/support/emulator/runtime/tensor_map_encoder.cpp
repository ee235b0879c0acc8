#include "runtime/tensor_map_encoder.h"

#include <cstring>
#include <type_traits>

#include "fault.h"
#include "machine/tensor_map.h"

namespace emulator {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) fail("invalid tensor map: ", rule);
}

uint64_t element_size(CUtensorMapDataType type) {
  if (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32) return 4;
  require(type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
          "only float16, bfloat16 and float32 are modelled");
  return 2;
}

}  // namespace

static_assert(std::is_same_v<decltype(encode_tensor_map), decltype(cuTensorMapEncodeTiled)>);

CUresult encode_tensor_map(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank,
                           void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* element_strides,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  require(rank >= 1 && rank <= TensorMap::kLargestRank, "the rank must be from 1 to 5");
  require(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B &&
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
          "interleaving, swizzle atoms and NaN fill are not modelled");
  TensorMap map{TensorMap::kMagic, uint8_t(rank), uint8_t(16 << swizzle), uint64_t(base)};
  require(map.base % 16 == 0, "the base must be 16-byte aligned");
  for (unsigned i = 0; i < rank; ++i) {
    map.sizes[i] = sizes[i];
    map.strides[i] = i == 0 ? element_size(type) : strides[i - 1];
    map.box[i] = box[i];
    require(sizes[i] >= 1 && sizes[i] <= uint64_t{1} << 32, "sizes must be from 1 to 2^32");
    require(i == 0 || (map.strides[i] % 16 == 0 && map.strides[i] < uint64_t{1} << 40),
            "strides must be multiples of 16 bytes, below 2^40");
    require(box[i] >= 1 && box[i] <= 256, "the box's sides must be from 1 to 256");
    require(element_strides[i] == 1, "element strides are not modelled");
  }
  const uint64_t row_bytes = box[0] * map.strides[0];
  require(row_bytes % 16 == 0, "the box's rows must be multiples of 16 bytes");
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE) {
    require(row_bytes <= map.swizzle, "the box's rows must be no wider than the swizzle");
    require(row_bytes == map.swizzle, "rows narrower than the swizzle are not modelled");
  }
  *encoded = {};
  std::memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}

}  // namespace emulator
