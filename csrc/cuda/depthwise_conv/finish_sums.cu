// The last step of every backward pass: the blocks' partial sums become the gradients.
#include <algorithm>

#include "cuda/common/dtype.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/depthwise_conv/kernels.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kMaxWarps = 32;

// `sums` is (parts, count). A lane takes one of the `count` sums, and the warps share its parts.
template <class Real>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    finish_sums_kernel(const Real* sums, int64_t parts, int64_t count, Divisor sums_a_channel,
                       Dtype dtype, void* grad_weight, void* grad_bias) {
  __shared__ Real of_warps[kMaxWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int64_t index = int64_t(blockIdx.x) * kWarpSize + lane;
  Real sum = 0;
  if (index < count) {
#pragma unroll 8
    for (int64_t part = warp; part < parts; part += warps) sum += sums[part * count + index];
  }
  of_warps[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || index >= count) return;
  for (int other = 1; other < warps; ++other) sum += of_warps[other][lane];

  int64_t channel = index;
  if (sums_a_channel.take_digit(channel) == sums_a_channel.value() - 1) {
    if (grad_bias) store_as(grad_bias, dtype, channel, sum);
  } else if (grad_weight) {
    store_as(grad_weight, dtype, index - channel, sum);
  }
}

template <class Real>
void finish(const Job& job, void* grad_weight, void* grad_bias, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  const int64_t count = problem.output_channels() * (problem.taps() + 1);
  const int64_t warps = std::min<int64_t>(ceil_div(job.plan.sum_parts, 8), kMaxWarps);
  launch(finish_sums_kernel<Real>,
         {unsigned(ceil_div(count, kWarpSize)), unsigned(warps * kWarpSize), 0, stream},
         static_cast<const Real*>(job.sums), job.plan.sum_parts, count, Divisor(problem.taps() + 1),
         problem.dtype, grad_weight, grad_bias);
}

}  // namespace

void finish_sums(const Job& job, void* grad_weight, void* grad_bias, cudaStream_t stream) {
  (job.problem.dtype == Dtype::kFloat64 ? finish<double> : finish<float>)(job, grad_weight,
                                                                          grad_bias, stream);
}

}  // namespace seqfuse::cuda::depthwise_conv
