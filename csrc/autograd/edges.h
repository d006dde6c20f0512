#pragma once

#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/custom_function.h>

namespace seqfuse::autograd {

// Whether this backward pass wants each operand's gradient. The operands are the node's first
// arguments, and only the defined ones have an edge.
inline c10::SmallVector<bool, 16> wanted_gradients(const torch::autograd::AutogradContext& context,
                                                   at::TensorList operands) {
  c10::SmallVector<bool, 16> wanted;
  size_t edge = 0;
  for (const at::Tensor& operand : operands)
    wanted.push_back(operand.defined() && context.needs_input_grad(edge++));
  return wanted;
}

}  // namespace seqfuse::autograd
