#include <map>
#include <mutex>

#include "cuda/common/device_limits.h"
#include "cuda/common/launch.cuh"

namespace seqfuse::cuda {
namespace {

// Its bound tells the host whether the code that runs was compiled with wgmma.
constexpr int kBoundWithWgmma = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kProbeBound = kBoundWithWgmma;
#else
constexpr int kProbeBound = 2 * kBoundWithWgmma;
#endif

__global__ void __launch_bounds__(kProbeBound) architecture_probe() {}

DeviceLimits read_limits(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  cudaFuncAttributes probe{};
  check(cudaFuncGetAttributes(&probe, architecture_probe));
  return {probe.ptxVersion, attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          probe.maxThreadsPerBlock == kBoundWithWgmma};
}

}  // namespace

const DeviceLimits& device_limits() {
  static std::mutex mutex;
  static std::map<int, DeviceLimits> known;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known[device] = read_limits(device);
}

}  // namespace seqfuse::cuda
