// What the transducer's launches share.
#pragma once

#include <algorithm>

#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::transducer {

using ctc::kMaxThreads;

__device__ inline int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kMaxThreads + threadIdx.x;
}

__device__ inline int64_t threads_in_grid() { return int64_t{gridDim.x} * kMaxThreads; }

inline Launch with_threads(int64_t threads, cudaStream_t stream) {
  return {ctc::blocks(ceil_div(threads, kMaxThreads)), kMaxThreads, 0, stream};
}

// For a kernel that strides over as much work as the device finds. It ends soon if there is none.
inline Launch with_at_most(int64_t threads, cudaStream_t stream) {
  return with_threads(std::min(threads, int64_t{2048} * device_limits().multiprocessors), stream);
}

template <class Body>
void with_16_bits(Dtype dtype, Body&& body) {
  dtype == Dtype::kFloat16 ? body.template operator()<__half>()
                           : body.template operator()<__nv_bfloat16>();
}

}  // namespace seqfuse::cuda::transducer
