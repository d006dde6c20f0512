#include "cuda/recurrent/pipeline/plan.h"

#include <algorithm>

#include "core/integer.h"
#include "cuda/recurrent/plan_costs.h"

namespace seqfuse::cuda::recurrent {
namespace {

constexpr int64_t kMostLayers = 8, kLeastSteps = 64, kMostChunks = 16, kPlanned = -1;

// In microseconds: a chunk's launch and the loading of its weights; the product between two layers;
// and what the host spends on a chunk, which must not make an eager call slower.
constexpr double kLaunch = 9, kProduct = 12, kHost = 35;
constexpr double kLeastGain = 1.1;

// An even number, so that a chunk of 16-bit frames starts at a whole word.
int64_t steps_of_chunk(int64_t steps, int64_t chunks) {
  return round_up(ceil_div(steps, chunks), 2);
}

}  // namespace

PipelinePlan plan_pipeline(const Problem& problem, int64_t layers, const Device& device,
                           const PlanOverrides& overrides, const CostModel& model) {
  PipelinePlan best{{}, problem.steps};
  const int64_t forced = overrides.value_or("chunks", kPlanned);
  if (forced == 0 || layers > kMostLayers || problem.steps < (forced > 0 ? 2 : kLeastSteps))
    return best;
  const Plan alone = choose_plan(problem, device, overrides, model);
  if (alone.strategy != Strategy::kPersistent) return best;
  const auto steps_alone = [&](const Problem& of, const Plan& plan) {
    const double scaling = plan.scales_gradients ? model.scaling(of) : 0;
    return plan.microseconds - scaling - model.around_teams(of, plan.kernel->exchange);
  };
  const double serial = double(layers) * (steps_alone(problem, alone) + kProduct);
  double least = std::numeric_limits<double>::infinity();
  // Layers that run at once share the device as directions do. A cluster waits until it has room.
  for (int64_t at_once = layers; at_once >= std::max<int64_t>(layers - 1, 2); --at_once) {
    Problem shared = problem;
    shared.directions = int(at_once);
    Plan plan = choose_plan(shared, device, overrides, model);
    if (plan.strategy != Strategy::kPersistent || (plan.kernel->exchange == Exchange::kPolled &&
                                                   plan.teams_of_launch < layers * plan.groups)) {
      continue;
    }
    const double step = (steps_alone(shared, plan) - kLaunch) / double(problem.steps);
    plan.teams_of_launch = plan.groups;
    plan.scales_gradients = alone.scales_gradients;
    for (int64_t chunks = 2; chunks <= kMostChunks; ++chunks) {
      if (forced > 0 ? chunks != forced : double(layers * chunks) * kHost > serial) continue;
      const int64_t chunk_steps = steps_of_chunk(problem.steps, chunks);
      const double turns = double(layers * chunks) / double(at_once) + double(at_once - 1);
      const double time =
          turns * (kLaunch + step * double(chunk_steps)) + double(layers) * kProduct;
      if (time >= least) continue;
      least = time;
      best = {plan, chunk_steps, forced > 0 ? serial : serial - time * kLeastGain};
    }
  }
  return best;
}

}  // namespace seqfuse::cuda::recurrent
