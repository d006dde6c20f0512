// The two ways through the time steps.
#pragma once

#include <optional>
#include <span>

#include "cuda/lstm/context.h"
#include "cuda/lstm/plan.h"

namespace seqfuse::cuda::lstm {

// These give up, having changed nothing, if the device refuses the launch. The backward pass
// returns a matrix whose rows add up to the bias gradient.
bool run_persistent(const Context& context, const Plan& plan, const Forward& pass);
std::optional<Matrix> run_persistent(const Context& context, const Plan& plan,
                                     const Backward& pass);

// `active_slots` has each step's count if the host knows the lengths, and is empty otherwise.
void run_stepwise(const Context& context, const Forward& pass,
                  std::span<const int64_t> active_slots);
void run_stepwise(const Context& context, const Backward& pass,
                  std::span<const int64_t> active_slots, const Matrix& grad_projection);

}  // namespace seqfuse::cuda::lstm
