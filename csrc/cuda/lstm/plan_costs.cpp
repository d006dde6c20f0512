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
  if (problem.pass == Pass::kForward) {
    const double serial = 0.46 + 0.05 * weights;
    return {serial, 0.7 * serial, 0.78 + 0.13 * weights};
  }
  constexpr double kMailThatStaysInL2 = 24e6;
  const double traffic = weights * size_of(problem.dtype);
  const double mail = double(teams) * plan.tiles * plan.kernel->tile_mail_bytes;
  const double serial = 0.48 + traffic * (mail > kMailThatStaysInL2 ? 0.14 : 0.06);
  return {serial, 0.7 * serial, 0.78 + 0.1 * traffic};
}

}  // namespace

double stepwise_microseconds(const Problem& problem) {
  constexpr double kHostStep = 10;  // two launches, on a quick host
  const double cells = double(problem.batch) * problem.directions * double(problem.padded_hidden);
  const double rate = problem.needs_exact_products() ? 4e7 : 1.1e9 / size_of(problem.dtype);
  const double product = cells * 8 * double(problem.padded_hidden) / rate;
  const double on_device = 5.5 + product + cells * size_of(problem.dtype) * 3e-6;
  return 4 + double(problem.steps) * std::max(on_device, kHostStep);
}

double persistent_microseconds(const Problem& problem, const Plan& plan, int teams, int stacked) {
  const PersistentKernel& kernel = *plan.kernel;
  const double weights = kernel.units * kernel.max_hidden / 4096.0;
  const TurnCosts turn = kernel.exchange == Exchange::kCluster
                             ? cluster_costs(problem, plan, weights)
                             : polled_costs(problem, plan, weights, teams);
  // Blocks that share a multiprocessor slow each other a little before it is full, too.
  const double latency = std::max(turn.alone, plan.tiles * turn.serial) * (0.9 + 0.1 * stacked);
  const double step = std::max(latency, stacked * plan.tiles * turn.busy);
  return 6 + plan.tiles + double(problem.steps) * step * (kernel.is_exact ? 1.6 : 1);
}

}  // namespace seqfuse::cuda::lstm
