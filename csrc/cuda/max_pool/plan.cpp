#include "cuda/max_pool/plan.h"

namespace seqfuse::cuda::max_pool {
namespace {

bool halves(const Window& axis, int kernel) {
  return axis.kernel == kernel && (kernel == 2 || kernel == 3) && axis.stride == 2 &&
         axis.dilation == 1 && axis.padding == kernel - 2;
}

}  // namespace

Strategy choose_strategy(const WindowProblem& problem, int alignment,
                         const PlanOverrides& overrides) {
  if (alignment < kVectorBytes || !position_fits_byte(problem.taps())) return Strategy::kGeneral;
  const int lanes = kVectorBytes / size_of(problem.dtype);
  const Window& columns = problem.columns;
  const bool has_vectors = problem.input_channels_last
                               ? problem.channels % lanes == 0
                               : columns.input % lanes == 0 && columns.input == 2 * columns.output;
  if (!has_vectors) return Strategy::kGeneral;
  if (halves(problem.rows, columns.kernel) && halves(columns, columns.kernel) &&
      overrides.allows("halving")) {
    return Strategy::kHalving;
  }
  const bool takes_vector = problem.input_channels_last && overrides.allows("vector");
  return takes_vector ? Strategy::kVector : Strategy::kGeneral;
}

}  // namespace seqfuse::cuda::max_pool
