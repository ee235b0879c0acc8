#include <map>
#include <mutex>

#include "cuda/launch.cuh"
#include "cuda/ptx/target.cuh"

namespace attnhead::cuda {
namespace {

// Never launched. Its attributes tell which of the built architectures the driver picks. Only
// its thread limit tells sm_90a from plain sm_90 PTX.
constexpr int kProbeThreadsOnSm90a = 64;
__global__ __launch_bounds__(ptx::kHasWarpgroups ? kProbeThreadsOnSm90a
                                                 : 32) void architecture_probe() {}

}  // namespace

Backend::Backend(int device, uintptr_t stream) : device_(device), stream_(stream) {
  make_current();
  traits_ = traits_of_current(device);
}

void Backend::make_current() const {
  int current;
  check(cudaGetDevice(&current));
  if (current != device_) check(cudaSetDevice(device_));
}

Backend::Traits Backend::traits_of_current(int device) {
  static std::mutex mutex;
  static std::map<int, Traits> known;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;

  cudaFuncAttributes probe;
  check(cudaFuncGetAttributes(&probe, architecture_probe));
  int shared_bytes, multiprocessors;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return known[device] = {probe.ptxVersion, shared_bytes, multiprocessors,
                          probe.maxThreadsPerBlock == kProbeThreadsOnSm90a};
}

}  // namespace attnhead::cuda
