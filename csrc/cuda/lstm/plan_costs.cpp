// The constants are microseconds, fitted to an H100.
#include "cuda/lstm/plan_costs.h"

#include <algorithm>

namespace seqfuse::cuda::lstm {
namespace {

// Of a block: what a turn adds when they follow each other, what it takes of a multiprocessor that
// several blocks share, and a step with one tile, which includes the exchange.
struct TurnCosts {
  double serial, busy, alone;
};

// `weights` counts a block's weights in units of 16 x 256 cells.
TurnCosts cluster_costs(const Problem& problem, const Plan& plan, double weights) {
  const double cells = plan.kernel->units / 16.0;
  const bool forward = problem.pass == Pass::kForward;
  double busy = forward ? 0.09 * cells + 0.19 * weights : 0.13 * cells + 0.125 * weights;
  if (problem.dtype == Dtype::kFloat32) busy *= forward ? 1.15 : 1.6;
  const double serial = 0.22 + 0.65 * busy;
  return {serial, busy, serial + 0.01 * plan.blocks};
}

TurnCosts polled_costs(const Problem& problem, const Plan& plan, double weights, int teams) {
  const double wait = plan.tiles == 1 ? 0.9 : 1.2;
  weights += 0.8 * std::max(weights - 4, 0.0);  // those past 4 come from shared memory
  if (problem.pass == Pass::kForward) {
    const double serial = 0.5 + 0.05 * weights;
    return {serial, 0.7 * serial, wait + 0.13 * weights};
  }
  constexpr double kMailThatStaysInL2 = 24e6;
  const double traffic = weights * size_of(problem.dtype);
  const double mail = double(teams) * plan.tiles * plan.kernel->tile_mail_bytes;
  const double serial = 0.48 + traffic * (mail > kMailThatStaysInL2 ? 0.14 : 0.06);
  return {serial, 0.7 * serial, wait + 0.1 * traffic};
}

// Of cuBLAS, at the sizes of a step.
double product_microseconds(const Problem& problem, double rows, double weights) {
  const double rate = problem.needs_exact_products() ? 4e7 : 1.1e9 / size_of(problem.dtype);
  constexpr double kBytesOfMicrosecond = 5e6;
  return problem.directions * weights *
         std::max(2 * rows / rate, size_of(problem.dtype) / kBytesOfMicrosecond);
}

}  // namespace

double stepwise_microseconds(const Problem& problem) {
  // A product and a kernel; the host is a quick one.
  constexpr double kHostPair = 10;
  const double device_pair =
      4 + size_of(problem.dtype) * 1.25 + (problem.pass == Pass::kBackward ? 1.5 : 0);
  const auto batch = double(problem.batch), hidden = double(problem.padded_hidden);
  const int pairs = problem.projection > 0 ? 2 : 1;
  const double weights =
      problem.projection > 0 ? 5 * hidden * double(problem.projection) : 4 * hidden * hidden;
  const double cell_bytes = batch * problem.directions * hidden * size_of(problem.dtype);
  const double on_device =
      pairs * device_pair + product_microseconds(problem, batch, weights) + cell_bytes * 3e-6;
  return 4 + double(problem.steps) * std::max(on_device, pairs * kHostPair);
}

double folding_microseconds(const Problem& problem) {
  if (problem.projection == 0) return 0;
  const double frames = double(problem.steps) * double(problem.batch),
               hidden = double(problem.padded_hidden);
  const double rows = 4 * hidden + frames * (problem.pass == Pass::kForward ? 1 : 6);
  return 30 + product_microseconds(problem, rows, hidden * double(problem.projection));
}

double persistent_microseconds(const Problem& problem, const Plan& plan, int teams, int stacked) {
  const PersistentKernel& kernel = *plan.kernel;
  // A last chunk that is not full costs about half as much for what it lacks.
  const double weights = kernel.units * (kernel.max_hidden + plan.blocks * kernel.units) / 8192.0;
  const TurnCosts turn = kernel.exchange == Exchange::kCluster
                             ? cluster_costs(problem, plan, weights)
                             : polled_costs(problem, plan, weights, teams);
  // Blocks that share a multiprocessor slow each other a little before it is full, too.
  const double latency = std::max(turn.alone, plan.tiles * turn.serial) * (0.9 + 0.1 * stacked);
  const double step = std::max(latency, stacked * plan.tiles * turn.busy);
  return 6 + plan.tiles + double(problem.steps) * step * (kernel.is_exact ? 1.6 : 1);
}

}  // namespace seqfuse::cuda::lstm
