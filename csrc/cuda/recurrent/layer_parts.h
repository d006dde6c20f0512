// The parts of a layer's passes that a pipeline of layers shares.
#pragma once

#include <optional>

#include "cuda/recurrent/weight_gradients.h"

namespace seqfuse::cuda::recurrent {

Matrix allocate_input_weight(const Context& context, const Layer& layer);

// Fills `input`, unless it is absent, and gives `pass` its recurrent weights. The throughput
// kernels have an order of their own.
void stage_weights(const Context& context, const Plan& plan, const Layer& layer,
                   const Matrix& input, Recurrence& pass, Copies& copies);

void stage_biases(const Context& context, const Layer& layer, Forward& pass, Copies& copies);

// The large products after the steps. `grad_input` may be absent.
void finish_backward(const Context& context, const Plan& plan, const Layer& layer,
                     const Backward& pass, const std::optional<WeightGradients>& of_weights,
                     const Matrix& input_weight, const Array3& grad_input,
                     const Parameters* grad_parameters);

}  // namespace seqfuse::cuda::recurrent
