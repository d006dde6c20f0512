#pragma once

#include "core/window.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::depthwise_conv {

// One pass over dense tensors in the problem's layouts, none of them empty. M is the multiplier.
struct Job {
  WindowProblem problem;
  const void* input;   // (N, C, H, W)
  const void* weight;  // (C M, taps)

  const void* bias;  // (C M), or null
  void* output;      // (N, C M, H', W'); null backward

  const void* grad_output;
  void *grad_input, *grad_weight, *grad_bias;  // each may be null
};

template <Isa isa>
void run(const Job& job);

}  // namespace seqfuse::cpu::depthwise_conv
