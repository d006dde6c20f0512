// How the layers of a one-direction stack overlap: each runs a chunk of steps behind the last.
#pragma once

#include "cuda/recurrent/plan.h"

namespace seqfuse::cuda::recurrent {

struct PipelinePlan {
  Plan steps;  // of a chunk
  int64_t chunk_steps = 0;
  // An estimate, of which a plan that only takes a layer at a time has none.
  double saved_microseconds = -std::numeric_limits<double>::infinity();
};

// `problem` is that of an inner layer. The override is `chunks`, where 0 forbids a pipeline.
PipelinePlan plan_pipeline(const Problem& problem, int64_t layers, const Device& device,
                           const PlanOverrides& overrides, const CostModel& model);

}  // namespace seqfuse::cuda::recurrent
