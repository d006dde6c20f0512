// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <stdexcept>
#include <string>

#include "cuda/common/device_limits.h"

namespace seqfuse::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it does not surface again in an unrelated call
  throw std::runtime_error(std::string("seqfuse: CUDA error: ") + cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

// Lifts the kernel's 48 KiB default to the device's limit. Always that same value, so that threads
// which launch one kernel with different sizes cannot undercut each other.
template <class Kernel>
void allow_all_shared_memory(Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int limit = device_limits().shared_bytes_per_block - int(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes == limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
}

struct Launch {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& how, const Arguments&... arguments) {
  constexpr size_t kSafeSharedBytes = 32 * 1024;  // leaves room for static shared memory
  if (how.grid.x == 0 || how.grid.y == 0 || how.grid.z == 0) return;
  if (how.shared_bytes > kSafeSharedBytes) allow_all_shared_memory(kernel);
  const cudaLaunchConfig_t config{how.grid, how.block, how.shared_bytes, how.stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace seqfuse::cuda
