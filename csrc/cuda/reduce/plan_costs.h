// How long a plan takes on an input that is streamed from memory.
#pragma once

#include "cuda/reduce/plan.h"

namespace seqfuse::cuda::reduce {

struct Estimate {
  int64_t splits;
  double microseconds;
};

// The fastest way to split an unsplit plan of rows, or else of columns, bands or strided, which
// take `run` columns side by side.
Estimate fastest_splits(const AxisProblem& problem, const Plan& plan, int64_t run,
                        const DeviceLimits& limits);

}  // namespace seqfuse::cuda::reduce
