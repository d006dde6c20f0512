#include <torch/library.h>

#include "args/depthwise_conv.h"
#include "cpu/depthwise_conv/kernels.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cpu::depthwise_conv {
namespace {

void run_pass(args::ConvCall& call) {
  const WindowProblem& problem = call.problem;
  const bool is_forward = call.output.defined();
  call.input = call.shape.dense(call.input, problem.input_channels_last);
  if (!is_forward)
    call.grad_output = call.shape.dense(call.grad_output, problem.output_channels_last);
  report_plan("depthwise_conv", [&] {
    return (is_forward ? "forward " : "backward ") + problem.describe() + ": tiles " +
           name_of(active_isa());
  });
  const Job job{problem,
                call.input.const_data_ptr(),
                call.weight.const_data_ptr(),
                args::data_or_null(call.bias),
                args::mutable_data_or_null(call.output),
                args::data_or_null(call.grad_output),
                args::mutable_data_or_null(call.grad_input),
                args::mutable_data_or_null(call.grad_weight),
                args::mutable_data_or_null(call.grad_bias)};
  with_isa([&]<Isa isa>() { run<isa>(job); });
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) {
  m.impl("depthwise_conv", TORCH_FN(args::conv_kernel<run_pass>));
  m.impl("_depthwise_conv_backward", TORCH_FN(args::conv_backward_kernel<run_pass>));
}

}  // namespace seqfuse::cpu::depthwise_conv
