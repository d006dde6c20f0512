// The last step of a backward pass: the blocks' partial sums become the gradients.
//
// The faster kernels fill their tiles with zeros where the input or the upstream gradient ends, and
// such a zero times an infinity or a NaN is a NaN that the true gradient does not have. Guarding
// each product would slow every call, so this kernel computes the rare suspects again, directly.
#include <algorithm>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/depthwise_conv/batches.cuh"
#include "cuda/depthwise_conv/direct.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kMaxWarps = 16, kLeastWidth = 8;
constexpr int kAtOnce = 8;  // parts that a thread has in flight

// Adds the values of the threads that are a multiple of `width` apart, in a fixed order, and gives
// each of them the sum. The whole block calls it.
template <class Real>
__device__ Real sum_across(Real value, int width, Real (&shared)[kMaxWarps][kWarpSize]) {
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  shared[threadIdx.x / kWarpSize][lane] = value;
  __syncthreads();
  Real sum = 0;
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) sum += warp < warps ? shared[warp][lane] : 0;
#pragma unroll
  for (int distance = kWarpSize / 2; distance >= kLeastWidth; distance /= 2) {
    if (distance >= width) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}

// Whether a window beyond the first or the last could hold this input element.
__device__ bool is_near_edge(const Window& axis, int64_t element) {
  return element <= axis.position(-1, axis.kernel - 1) || element >= axis.position(axis.output, 0);
}

// The block writes the input's gradient again near the edges of each channel that a lane suspects.
// A neighbouring block may write the same values.
template <class T>
__device__ void mend_input_gradient(const DirectJob& job, int64_t output_channel, bool is_suspect) {
  const WindowProblem& problem = job.problem;
  const int64_t mine = job.by_multiplier.divide(output_channel);
  const int64_t inputs = problem.batch * problem.rows.input * problem.columns.input;
#pragma unroll 1
  while (const unsigned suspects = __ballot_sync(kAllLanes, is_suspect)) {
    const int64_t channel = __shfl_sync(kAllLanes, mine, __ffs(suspects) - 1);
    is_suspect &= mine != channel;
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < inputs; i += blockDim.x) {
      Pixel at{i, channel};
      at.column = job.by_input_width.take_digit(at.sample);
      at.row = job.by_input_height.take_digit(at.sample);
      if (is_near_edge(problem.rows, at.row) || is_near_edge(problem.columns, at.column)) {
        write_input_gradient<T, int64_t>(job, at);
      }
    }
  }
}

// A block takes `width` taps, and several workers share the parts of each.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    finish_kernel(const __grid_constant__ DirectJob job, Divisor sums_a_channel, int width) {
  using Real = Accumulator<T>;
  __shared__ Real shared[2][kMaxWarps][kWarpSize];
  const int worker = threadIdx.x / width, workers = blockDim.x / width;
  const int64_t count = job.problem.output_channels() * sums_a_channel.value();
  const int64_t index = int64_t(blockIdx.x) * width + threadIdx.x % width;
  int64_t channel = index;
  const int tap = int(sums_a_channel.take_digit(channel));
  const bool exists = index < count, is_weight = exists && tap < job.problem.taps();
  await_dependency();

  const T weight = static_cast<const T*>(job.weight)[is_weight ? index - channel : 0];
  if (job.sums) {
    Real sum = 0;
    const Real* terms = static_cast<const Real*>(job.sums) + index;
    load_in_batches<kAtOnce>(
        worker, exists ? int(job.plan.sum_parts) : 0, workers,
        [&](bool wanted, int part) { return terms[unsigned(wanted ? part : 0) * count]; },
        [&](int /*part*/, Real term) { sum += term; });
    sum = sum_across(sum, width, shared[0]);
    // Every warp has the same sums, so the block takes this branch as one.
    const bool is_suspect = is_weight && job.grad_weight && isnan(sum);
    if (__any_sync(kAllLanes, is_suspect)) {
      TapGradients<T, int64_t, 1, 4> again;
      again.add(job, channel, tap, worker, workers,
                [&] { return is_suspect && !isnan(again.sums[0]); });
      const Real mended = sum_across(again.sums[0], width, shared[1]);
      if (is_suspect) sum = mended;
    }
    if (worker == 0 && exists) write_tap_gradient<T>(job, channel, tap, sum);
  }
  mend_input_gradient<T>(job, channel, is_weight && job.grad_input && !isfinite(Real(weight)));
}

}  // namespace

void finish_backward(const Job& given, cudaStream_t stream) {
  const DirectJob job(given);
  const WindowProblem& problem = job.problem;
  const int64_t count = problem.output_channels() * (problem.taps() + 1);
  // Spare workers cost a large problem little, and keep its mending short.
  const int64_t workers = std::max(ceil_div(job.plan.sum_parts, kAtOnce), job.windows / 4096);
  const int width = workers > kMaxWarps ? kLeastWidth : kWarpSize;
  const int64_t warps = std::clamp<int64_t>(ceil_div(workers * width, kWarpSize), 2, kMaxWarps);
  const Launch how{unsigned(ceil_div(count, width)), unsigned(warps * kWarpSize), 0, stream};
  with_dtype(problem.dtype, [&]<class T>() {
    launch_dependent(finish_kernel<T>, how, job, Divisor(problem.taps() + 1), width);
  });
}

}  // namespace seqfuse::cuda::depthwise_conv
