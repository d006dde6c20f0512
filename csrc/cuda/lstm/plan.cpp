#include "cuda/lstm/plan.h"

#include <algorithm>
#include <limits>
#include <sstream>

#include "core/integer.h"
#include "cuda/lstm/plan_costs.h"

namespace seqfuse::cuda::lstm {
namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block
constexpr int kMostTiles = 64;
constexpr int64_t kSmallTableBytes = 64 << 20;

const char* name_of(Exchange exchange) {
  return exchange == Exchange::kCluster ? "cluster" : "polled";
}

bool can_be_persistent(const Problem& problem, const Device& device) {
  const int64_t places = problem.steps * round_up(problem.batch, kTile) * problem.directions;
  // The table of turns has 16 bytes a place, also where a packed batch has no frame.
  const int64_t table_bytes = 16 * places,
                gate_bytes = 8 * problem.frames * problem.directions * problem.padded_hidden;
  return problem.dtype != Dtype::kFloat64 && device.limits.architecture >= 80 &&
         places * problem.padded_hidden <= std::numeric_limits<uint32_t>::max() &&
         table_bytes <= std::max(gate_bytes, kSmallTableBytes);
}

// The kernels rely on it: see full_chunks.
bool is_smallest_that_fits(const PersistentKernel& kernel, int64_t hidden,
                           std::span<const PersistentKernel> kernels) {
  return kernel.max_hidden >= hidden &&
         std::none_of(kernels.begin(), kernels.end(), [&](const PersistentKernel& other) {
           return other.exchange == kernel.exchange && other.is_exact == kernel.is_exact &&
                  other.max_hidden >= hidden && other.max_hidden < kernel.max_hidden;
         });
}

struct Candidate {
  Plan plan;
  double microseconds = std::numeric_limits<double>::infinity();
};

Candidate lay_out(const Problem& problem, const Device& device, const PersistentKernel& kernel,
                  int tiles) {
  const bool is_cluster = kernel.exchange == Exchange::kCluster;
  Plan plan{&kernel};
  plan.blocks = std::max<int>(ceil_div(problem.padded_hidden, kernel.units), is_cluster ? 2 : 1);
  plan.groups = int(ceil_div(problem.batch, kTile * tiles));
  plan.tiles = tiles;
  plan.shared_bytes = kernel.fixed_shared_bytes + tiles * kernel.tile_shared_bytes;
  if (plan.shared_bytes > device.limits.shared_bytes_per_block) return {};

  const int stacked =
      std::min(kernel.blocks_per_multiprocessor, device.limits.shared_bytes_per_multiprocessor /
                                                     (plan.shared_bytes + kReservedSharedBytes));
  const int alone = is_cluster ? device.resident_clusters.at(plan.blocks)
                               : device.limits.multiprocessors / plan.blocks;
  if (alone == 0 || stacked == 0) return {};
  const int teams = plan.groups * problem.directions;
  const int waves = ceil_div(teams, alone * stacked), teams_of_wave = ceil_div(teams, waves);
  plan.teams_of_launch = is_cluster ? teams : teams_of_wave;
  return {plan, folding_microseconds(problem) +
                    waves * persistent_microseconds(problem, plan, teams_of_wave,
                                                    ceil_div(teams_of_wave, alone))};
}

void shrink(Device& device, const PlanOverrides& overrides) {
  DeviceLimits& limits = device.limits;
  const auto at_most = [&](const char* name, int& value) {
    value = int(std::min<int64_t>(value, overrides.value_or(name, value)));
  };
  at_most("architecture", limits.architecture);
  if (limits.architecture < 90) device.resident_clusters = {};
  at_most("multiprocessors", limits.multiprocessors);
  at_most("shared_bytes", limits.shared_bytes_per_multiprocessor);
  limits.shared_bytes_per_block = std::min(
      limits.shared_bytes_per_block, limits.shared_bytes_per_multiprocessor - kReservedSharedBytes);
}

}  // namespace

Plan choose_plan(const Problem& problem, Device device, std::span<const PersistentKernel> kernels,
                 const PlanOverrides& overrides) {
  shrink(device, overrides);
  if (!can_be_persistent(problem, device)) return {};
  Candidate best;
  if (overrides.allows("stepwise")) best.microseconds = stepwise_microseconds(problem);
  const int most_tiles = int(std::min<int64_t>(ceil_div(problem.batch, kTile), kMostTiles));
  const int forced_tiles = int(std::min<int64_t>(overrides.value_or("tiles", 0), most_tiles));
  for (const PersistentKernel& kernel : kernels) {
    if (kernel.is_exact != problem.needs_exact_products() ||
        !overrides.allows(name_of(kernel.exchange)) ||

        !is_smallest_that_fits(kernel, problem.padded_hidden, kernels)) {
      continue;
    }
    for (int tiles = 1; tiles <= most_tiles; ++tiles) {
      if (forced_tiles > 0 && tiles != forced_tiles) continue;
      const Candidate candidate = lay_out(problem, device, kernel, tiles);
      if (candidate.microseconds < best.microseconds) best = candidate;
    }
  }
  return best.plan;
}

std::string describe(const Problem& problem, const Plan& plan) {
  std::ostringstream text;
  text << (problem.pass == Pass::kForward ? "forward " : "backward ")
       << seqfuse::name_of(problem.dtype) << " T=" << problem.steps << " N=" << problem.batch
       << " H=" << problem.padded_hidden << " directions=" << problem.directions;
  if (problem.projection > 0) text << " P=" << problem.projection;
  text << ": ";
  if (plan.kernel == nullptr) return text.str() + "stepwise";
  text << name_of(plan.kernel->exchange) << " blocks=" << plan.blocks << " groups=" << plan.groups
       << " tiles=" << plan.tiles
       << " launches=" << ceil_div(plan.groups * problem.directions, plan.teams_of_launch);
  return text.str();
}

}  // namespace seqfuse::cuda::lstm
