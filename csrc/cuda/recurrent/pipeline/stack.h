// A one-direction stack of equal sequences, whose layers run at once on chunks of their steps.
#pragma once

#include <span>

#include "cuda/recurrent/layer.h"
#include "cuda/recurrent/pipeline/plan.h"

namespace seqfuse::cuda::recurrent {

struct Stack {
  Layer first;  // but that its states, gates and saved states have the rows of all layers
  std::span<const Parameters> upper;
  // If the pass saves: each inner layer's h_0 and outputs, [(steps + 1) * batch][padded_hidden].
  void* inner_outputs;
};

void run_forward(const Context& context, const PipelinePlan& plan, const Stack& stack,
                 const Matrix& output, const State& final);

// `upper` has the further layers' gradients.
void run_backward(const Context& context, const PipelinePlan& plan, const Stack& stack,
                  const Matrix& grad_output, const State& grad_final, const Gradients& gradients,
                  std::span<const Parameters> upper);

}  // namespace seqfuse::cuda::recurrent
