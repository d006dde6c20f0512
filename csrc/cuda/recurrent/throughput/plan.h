#pragma once

#include "cuda/recurrent/plan.h"
#include "cuda/recurrent/throughput/geometry.h"

namespace seqfuse::cuda::recurrent::throughput {

// Its time is infinite if the strategy cannot run the problem.
Plan best_plan(const Problem& problem, const Device& device, const PlanOverrides& overrides,
               const CostModel& model);

}  // namespace seqfuse::cuda::recurrent::throughput
