#include "cuda/recurrent/torch_resources.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>

#include "cuda/common/runtime_calls.h"
#include "runtime/process_groups.h"

namespace seqfuse::cuda::recurrent {
namespace {

// ATen warns if this is a thread's first use of CUDA. The query gives such a thread the device's
// primary context, and unlike cudaSetDevice, leaves any other context current.
cublasHandle_t blas_handle(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  C10_CUDA_CHECK(query_capture(stream, &status));
  return at::cuda::getCurrentCUDABlasHandle();
}

Device read_facts() {
  Device device{device_limits()};
  for (int size = 2; device.limits.architecture >= 90 && size <= kLargestCluster; ++size) {
    for (int stacked = 1; stacked <= kMostStacked; ++stacked) {
      device.resident_clusters.at(size).at(stacked) = resident_clusters(size, stacked);
    }
  }
  return device;
}

int reserved_multiprocessors(int all) {
  constexpr int kMostOfNccl = 32;
  const int carved_out = at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0);
  if (carved_out <= 0 && !has_process_group()) return 0;
  return std::clamp(carved_out, std::min(kMostOfNccl, all / 3), all - 1);
}

}  // namespace

// The handle is this thread's own, and its mode follows PyTorch's switch for matmul, not for RNNs.
TorchResources::TorchResources()
    : stream_(c10::cuda::getCurrentCUDAStream()), blas_(blas_handle(stream_)) {
  check_blas(cublasGetMathMode(blas_, &math_mode_));
  check_blas(cublasSetMathMode(blas_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

// Setting the stream drops our workspace. torch sets its own whenever it hands the handle out.
TorchResources::~TorchResources() {
  cublasSetMathMode(blas_, math_mode_);
  cublasSetStream(blas_, stream_);
}

void Context::on_stream(cudaStream_t other, const std::function<void(const Context&)>& work) const {
  const c10::cuda::CUDAStreamGuard guard(
      c10::cuda::getStreamFromExternal(other, c10::cuda::current_device()));
  check_blas(cublasSetStream(blas, other));
  scoped([&] { work({other, blas, allows_tf32, memory}); });
  check_blas(cublasSetStream(blas, stream));
}

Device current_device_facts() {
  static std::mutex mutex;
  static std::map<at::DeviceIndex, Device> known;
  const at::DeviceIndex index = c10::cuda::current_device();
  const std::lock_guard lock(mutex);
  if (!known.contains(index)) known[index] = read_facts();
  Device device = known[index];
  device.reserved = reserved_multiprocessors(device.limits.multiprocessors);
  return device;
}

}  // namespace seqfuse::cuda::recurrent
