#include "cuda/lstm/plan_costs.h"

#include <algorithm>

namespace seqfuse::cuda::lstm {

double stepwise_microseconds(const Problem& problem) {
  const double cells = double(problem.batch) * problem.directions * problem.padded_hidden;
  return problem.steps *
         (7 + cells * size_of(problem.dtype) * (4e-6 + problem.padded_hidden * 7e-9));
}

double persistent_microseconds(const Problem& problem, const Plan& plan, int /*teams*/,
                               int stacked) {
  const PersistentKernel& kernel = *plan.kernel;
  const bool polled = kernel.exchange == Exchange::kPolled;
  double turn = 0.22 + 0.2 * kernel.units * kernel.max_hidden / 16384;
  if (polled && problem.pass == Pass::kBackward) turn *= size_of(problem.dtype);
  const double hop = polled ? 0.8 : 0.2 + 0.005 * plan.blocks;
  return 5 + problem.steps * std::max(hop + turn, plan.tiles * turn) * (1 + 0.4 * (stacked - 1));
}

}  // namespace seqfuse::cuda::lstm
