#include "cuda/fused/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/sm90/tile_source.cuh"

namespace attnhead::cuda::sm90 {
namespace {

// Through the runtime, so that the package links no driver library and imports without one.
decltype(cuTensorMapEncodeTiled)* find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
  if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

}  // namespace

Tensor as_stored(const KvTensor& kv) {
  Tensor stored = kv;
  if (!kv.pages.table.present()) return stored;
  stored.batches = kv.pages.count, stored.batch_stride = kv.pages.stride;
  stored.rows = kv.rows > 0 ? kv.pages.size : 0;
  return stored;
}

TileSource TileSource::of_cache(const KvTensor& kv, int tile_rows) {
  return {as_stored(kv), kv.pages.table.present() ? kPageStep : tile_rows};
}

// The tensor is known to be chunked.
bool tma_can_address(const Tensor& x) {
  const bool has_rows = x.rows == 1 || (x.rows > 1 && x.row_stride != 0);
  return has_rows && x.columns > 0 && x.batches <= INT_MAX &&
         (x.row_stride | x.head_stride | x.batch_stride) >> 40 == 0;
}

TileSource::TileSource(const Tensor& x, int tile_rows)
    : has_heads(x.head_stride != 0), has_batches(x.batch_stride != 0) {
  static const auto encode = find_encoder();
  const auto stride = [&](int64_t bytes) -> cuuint64_t { return bytes ? bytes : 2 * x.columns; };
  const cuuint64_t sizes[] = {cuuint64_t(x.columns), cuuint64_t(x.rows),
                              cuuint64_t(has_heads ? x.heads : 1),
                              cuuint64_t(has_batches ? x.batches : 1)};
  const cuuint64_t strides[] = {stride(x.row_stride), stride(x.head_stride),
                                stride(x.batch_stride)};
  const cuuint32_t box[] = {64, cuuint32_t(tile_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  const CUresult result =
      encode(&map,
             x.dtype == DType::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                        : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
             4, x.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  }
}

}  // namespace attnhead::cuda::sm90
