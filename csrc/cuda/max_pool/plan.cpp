#include "cuda/max_pool/plan.h"

namespace seqfuse::cuda::max_pool {
namespace {

bool halves(const Window& axis, int kernel) {
  return axis.kernel == kernel && (kernel == 2 || kernel == 3) && axis.stride == 2 &&
         axis.dilation == 1 && axis.padding == kernel - 2;
}

}  // namespace

Strategy choose_strategy(const WindowProblem& problem, int alignment, Pass pass,
                         const PlanOverrides& overrides) {
  if (!position_fits_byte(problem.taps())) return Strategy::kGeneral;
  // A small problem takes as long as its longest thread.
  const bool is_small =
      problem.batch *
          (pass == Pass::kBackward ? problem.input_strides() : problem.output_strides()).sample <=
      120'000;
  const bool takes_single = overrides.strategy.empty() ? is_small : overrides.allows("single");
  const Strategy scalar =
      takes_single && problem.has_small_offsets() ? Strategy::kSingle : Strategy::kGeneral;
  if (alignment < kVectorBytes) return scalar;
  const int lanes = kVectorBytes / size_of(problem.dtype);
  const Window& columns = problem.columns;
  const bool has_vectors = problem.input_channels_last
                               ? problem.channels % lanes == 0
                               : columns.input % lanes == 0 && columns.input == 2 * columns.output;
  if (!has_vectors) return scalar;
  if (halves(problem.rows, columns.kernel) && halves(columns, columns.kernel) &&
      pass != Pass::kForwardWithIndices && overrides.allows("halving")) {
    return Strategy::kHalving;
  }
  const bool takes_vector = problem.input_channels_last && overrides.allows("vector");
  return takes_vector ? Strategy::kVector : scalar;
}

}  // namespace seqfuse::cuda::max_pool
