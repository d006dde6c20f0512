// All steps of a large batch in one launch. Both passes give up if the device refuses it.
#pragma once

#include <optional>

#include "cuda/recurrent/layer.h"

namespace seqfuse::cuda::recurrent::throughput {

// Without `input`, a work matrix, pass.gates holds the input's products.
bool run(const Context& context, const Plan& plan, const Layer& layer, const Forward& pass,
         const Matrix& input);

// Returns a matrix whose rows add up to the bias gradient.
std::optional<Matrix> run(const Context& context, const Plan& plan, const Layer& layer,
                          const Backward& pass);

}  // namespace seqfuse::cuda::recurrent::throughput
