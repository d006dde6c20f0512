#include <torch/library.h>

#include "args/depthwise_conv.h"
#include "cpu/common/window_pages.h"
#include "cpu/depthwise_conv/kernels.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cpu::depthwise_conv {
namespace {

// A lane is a channel, and half-empty vectors are slower than full ones of half the size.
Isa choose_isa(const WindowProblem& problem) {
  const int64_t bytes = problem.channels * std::max(size_of(problem.dtype), 4);
  return bytes <= vector_bytes(Isa::kAvx2) ? std::min(active_isa(), Isa::kAvx2) : active_isa();
}

void run_pass(args::ConvCall& call) {
  const WindowProblem& problem = call.problem;
  const bool is_forward = call.output.defined();
  call.input = call.shape.dense(call.input, problem.input_channels_last);
  if (!is_forward)
    call.grad_output = call.shape.dense(call.grad_output, problem.output_channels_last);
  report_plan("depthwise_conv", [&] {
    return (is_forward ? "forward " : "backward ") + problem.describe() + ": tiles " +
           name_of(choose_isa(problem));
  });
  const at::Tensor& result = is_forward ? call.output : call.grad_input;
  if (result.defined())
    prepare_pages(result.mutable_data_ptr(), static_cast<int64_t>(result.nbytes()));
  const Job job{problem,
                call.input.const_data_ptr(),
                call.weight.const_data_ptr(),
                args::data_or_null(call.bias),
                args::mutable_data_or_null(call.output),
                args::data_or_null(call.grad_output),
                args::mutable_data_or_null(call.grad_input),
                args::mutable_data_or_null(call.grad_weight),
                args::mutable_data_or_null(call.grad_bias)};
  with_isa(choose_isa(problem), [&]<Isa isa>() { run<isa>(job); });
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) {
  m.impl("depthwise_conv", TORCH_FN(args::conv_kernel<run_pass>));
  m.impl("_depthwise_conv_backward", TORCH_FN(args::conv_backward_kernel<run_pass>));
}

}  // namespace seqfuse::cpu::depthwise_conv
