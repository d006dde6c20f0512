// The launchers of the depthwise convolution's kernels. No tensor is empty.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {

// One pass. M is the multiplier, and the layouts are the problem's.
struct Job {
  WindowProblem problem;
  Plan plan;
  ImageStrides input_strides{}, output_strides{};
  const void* input = nullptr;   // (N, C, H, W)
  const void* weight = nullptr;  // (C M, taps); for a general kernel see wants_transposed_weight

  const void* bias = nullptr;  // (C M), or null
  void* output = nullptr;      // (N, C M, H', W')

  const void* grad_output = nullptr;
  void* grad_input = nullptr;   // or null. The tuned kernels write it only for M = 1.
  void* grad_weight = nullptr;  // or null
  void* grad_bias = nullptr;    // or null
  void* sums = nullptr;         // (sum_parts, C M, taps + 1) accumulators, the bias's last; or null
};

// The general kernels read a weight for each tap, so neighbouring channels' should be neighbours,
// if the work is worth the launch that transposes them.
inline bool wants_transposed_weight(const WindowProblem& problem) {
  const int64_t outputs = problem.batch * problem.output_strides().sample;
  return problem.output_channels_last && outputs > (8 << 20) / problem.taps();
}

void direct_forward(const Job& job, cudaStream_t stream);
void direct_backward(const Job& job, cudaStream_t stream);  // complete unless it has job.sums

void general_forward(const Job& job, cudaStream_t stream);
void general_input_gradient(const Job& job, cudaStream_t stream);
void general_weight_sums(const Job& job, cudaStream_t stream);

void lines_forward(const Job& job, cudaStream_t stream);
void lines_backward(const Job& job, cudaStream_t stream);

void matrix_forward(const Job& job, cudaStream_t stream);
void matrix_backward(const Job& job, cudaStream_t stream);

void rolling_forward(const Job& job, cudaStream_t stream);
void rolling_backward(const Job& job, cudaStream_t stream);

// Adds up job.sums in a fixed order, and mends what a NaN or an infinity has wrongly reached.
void finish_backward(const Job& job, cudaStream_t stream);

}  // namespace seqfuse::cuda::depthwise_conv
