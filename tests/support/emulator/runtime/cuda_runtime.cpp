// Stand-ins for the CUDA runtime functions that the launchers and nvcc's own stubs call.
// A launch runs to its end before it returns, whatever its stream.
#include <cuda_runtime_api.h>

#include <mutex>

#include "runtime/device.h"
#include "runtime/tensor_map_encoder.h"

namespace emulator {
namespace {

thread_local const Device* current_device = &kDevices[0];
thread_local std::string last_failure;

const Device& device() { return *current_device; }

const Device& device_numbered(int number) {
  if (number < 0 || number >= std::ssize(kDevices)) fail("there is no device ", number);
  return kDevices[number];
}

// A fault becomes an error code, and its report becomes that code's string.
template <typename Action>
cudaError_t as_status(Action action) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  try {
    action();
    return cudaSuccess;
  } catch (const std::exception& error) {
    last_failure = error.what();
    return cudaErrorLaunchFailure;
  }
}

void launch_kernel(Kernel& kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  if (block.y != 1 || block.z != 1) fail("blocks of more than one dimension are not modelled");
  const Program& program = runtime().program_for(kernel, device());
  if (program.syntax.static_shared_bytes + shared_bytes > kSharedBytesWithoutOptIn &&
      shared_bytes > kernel.opted_in_shared_bytes[&device()]) {
    fail(shared_bytes, " bytes of dynamic shared memory need cudaFuncSetAttribute\n  of kernel ",
         kernel.name);
  }
  runtime().launch(device(), program, {grid.x, grid.y, grid.z}, block.x, shared_bytes, arguments);
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterFunction(void** fat_binary, const char* host_function, char*, const char* name,
                            int, uint3*, uint3*, dim3*, dim3*, int*) {
  runtime().kernels[host_function] = {name, fat_binary};
}

// nvcc's stubs for <<<...>>> refer to these three. The launchers call cudaLaunchKernel instead.
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) {
  return cudaErrorNotSupported;
}
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaErrorNotSupported;
}

const char* cudaGetErrorString(cudaError_t) { return last_failure.c_str(); }

cudaError_t cudaSetDevice(int number) {
  return as_status([&] { current_device = &device_numbered(number), ++runtime().device_changes; });
}

cudaError_t cudaGetDevice(int* number) {
  *number = current_device - kDevices;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int number) {
  return as_status([&] {
    const Device& asked = device_numbered(number);
    if (attribute == cudaDevAttrMultiProcessorCount) return void(*value = asked.multiprocessors);
    if (attribute != cudaDevAttrMaxSharedMemoryPerBlockOptin) fail("unknown device attribute");
    *value = asked.shared_bytes_per_block;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return as_status([&] {
    *attributes = {};
    const Kernel& kernel = runtime().kernels.at(function);
    attributes->ptxVersion = kernel.architecture_on(device());
    attributes->maxThreadsPerBlock = runtime().program_for(kernel, device()).syntax.max_threads;
    // The most that the thread limit allows. Only ptxas knows the true count.
    attributes->numRegs = std::min(65536 / attributes->maxThreadsPerBlock / 8 * 8, 255);
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return as_status([&] {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
      fail("unknown function attribute");
    if (size_t(value) > device().shared_bytes_per_block) fail("too much shared memory: ", value);
    runtime().kernels.at(function).opted_in_shared_bytes[&device()] = value;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return as_status([&] {
    if (symbol != std::string_view("cuTensorMapEncodeTiled")) fail("unknown entry point ", symbol);
    *function = reinterpret_cast<void*>(&encode_tensor_map);
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return as_status(
      [&] { launch_kernel(runtime().kernels.at(function), grid, block, arguments, shared_bytes); });
}

}  // extern "C"
