#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "args/common.h"
#include "args/depthwise_conv.h"
#include "cuda/depthwise_conv/kernels.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr const char* kOp = "depthwise_conv";

// Plans the pass and makes its operands dense. Only the tuned 1-d kernels take two layouts at once.
Job prepare(args::ConvCall& call, Pass pass) {
  Request request{call.problem, pass, 16, device_limits(), plan_overrides(kOp)};
  WindowProblem& problem = request.problem;
  if (problem.input_channels_last != problem.output_channels_last &&
      (!problem.rows.is_trivial() || make_plan(request).strategy == Strategy::kGeneral)) {
    problem.input_channels_last = problem.output_channels_last =
        pass == Pass::kForward ? problem.output_channels_last : problem.input_channels_last;
  }
  call.input = call.shape.dense(call.input, problem.input_channels_last);
  if (pass == Pass::kBackward) {
    call.grad_output = call.shape.dense(call.grad_output, problem.output_channels_last);
  }
  const void* input = call.input.const_data_ptr();
  const void* grad_output = args::data_or_null(call.grad_output);
  request.alignment = args::common_alignment({input, grad_output});
  const Job job{problem,
                make_plan(request),
                problem.input_strides(),
                problem.output_strides(),
                input,
                call.weight.const_data_ptr(),
                args::data_or_null(call.bias),
                args::mutable_data_or_null(call.output),
                grad_output,
                args::mutable_data_or_null(call.grad_input)};
  report_plan(kOp, [&] {
    return (pass == Pass::kForward ? "forward " : "backward ") + problem.describe() + ": " +
           job.plan.describe();
  });
  return job;
}

void run_general(void (*kernel)(const Job&, cudaStream_t), Job job, at::Tensor weight,
                 cudaStream_t stream) {
  if (wants_transposed_weight(job.problem)) weight = weight.flatten(1).t().contiguous();
  job.weight = weight.const_data_ptr();
  kernel(job, stream);
}

void forward(args::ConvCall& call) {
  const c10::cuda::CUDAGuard guard(call.input.device());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  const Job job = prepare(call, Pass::kForward);
  if (job.plan.strategy == Strategy::kGeneral) {
    run_general(general_forward, job, call.weight, stream);
  } else if (job.plan.strategy == Strategy::kMatrix) {
    matrix_forward(job, stream);
  } else {
    (job.plan.strategy == Strategy::kLines ? lines_forward : rolling_forward)(job, stream);
  }
}

void backward(args::ConvCall& call) {
  const c10::cuda::CUDAGuard guard(call.input.device());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  Job job = prepare(call, Pass::kBackward);
  const WindowProblem& problem = job.problem;
  const Strategy strategy = job.plan.strategy;
  at::Tensor sums;
  if (call.grad_weight.defined() || call.grad_bias.defined()) {
    sums =
        call.weight.new_empty({job.plan.sum_parts, problem.output_channels(), problem.taps() + 1},
                              args::accumulator_type(call.weight.scalar_type()));
    job.sums = sums.mutable_data_ptr();
  }
  if (job.grad_input != nullptr && (strategy == Strategy::kGeneral || problem.multiplier > 1)) {
    run_general(general_input_gradient, job, call.weight, stream);
    job.grad_input = nullptr;
  }
  if (job.sums == nullptr && job.grad_input == nullptr) return;
  if (strategy == Strategy::kGeneral) {
    general_weight_sums(job, stream);
  } else if (strategy == Strategy::kMatrix) {
    matrix_backward(job, stream);
  } else {
    (strategy == Strategy::kLines ? lines_backward : rolling_backward)(job, stream);
  }
  if (job.sums == nullptr) return;
  finish_sums(job, args::mutable_data_or_null(call.grad_weight),
              args::mutable_data_or_null(call.grad_bias), stream);
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CUDA, m) {
  m.impl("depthwise_conv", TORCH_FN(args::conv_kernel<forward>));
  m.impl("_depthwise_conv_backward", TORCH_FN(args::conv_backward_kernel<backward>));
}

}  // namespace seqfuse::cuda::depthwise_conv
