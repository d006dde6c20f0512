#include "cuda/lstm/persistent/plan.h"

#include <algorithm>

#include "core/integer.h"
#include "cuda/lstm/plan_costs.h"

namespace seqfuse::cuda::lstm {
namespace {

constexpr int kMostTiles = 64;
constexpr double kSchedulingMicroseconds = 3;
constexpr int64_t kSmallTableBytes = 64 << 20;

bool can_be_persistent(const Problem& problem, const Device& device) {
  const int64_t places = problem.steps * round_up(problem.batch, kTile) * problem.directions;
  // The table of turns has 16 bytes a place, also where a packed batch has no frame.
  const int64_t table_bytes = 16 * places,
                gate_bytes = 8 * problem.frames * problem.directions * problem.padded_hidden;
  return problem.dtype != Dtype::kFloat64 && device.limits.architecture >= 80 &&
         places * problem.padded_hidden <= std::numeric_limits<uint32_t>::max() &&
         table_bytes <= std::max(gate_bytes, kSmallTableBytes);
}

Candidate lay_out(const Problem& problem, const Device& device, const PersistentKernel& kernel,
                  int tiles) {
  const bool is_cluster = kernel.exchange == Exchange::kCluster;
  Plan plan{Strategy::kPersistent, &kernel};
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
  return {plan, kSchedulingMicroseconds + folding_microseconds(problem) +
                    waves * persistent_microseconds(problem, plan, teams_of_wave,
                                                    ceil_div(teams_of_wave, alone))};
}

bool fits(const Problem& problem, const PersistentKernel& kernel) {
  return kernel.is_exact == problem.needs_exact_products() &&
         problem.padded_hidden > kernel.min_hidden &&
         round_up(problem.padded_hidden, kernel.units) <= kernel.max_hidden;
}

}  // namespace

Candidate best_persistent(const Problem& problem, const Device& device,
                          std::span<const PersistentKernel> kernels,
                          const PlanOverrides& overrides) {
  Candidate best;
  if (!can_be_persistent(problem, device)) return best;
  const int64_t all_tiles = ceil_div(problem.batch, kTile);
  const int most_tiles = int(std::min<int64_t>(all_tiles, kMostTiles));
  const int forced_tiles = int(std::min<int64_t>(overrides.value_or("tiles", 0), most_tiles));
  for (const PersistentKernel& kernel : kernels) {
    if (!fits(problem, kernel) || !overrides.allows(name_of(kernel.exchange)) ||
        overrides.value_or("units", kernel.units) != kernel.units) {
      continue;
    }
    for (int tiles = 1; tiles <= most_tiles; ++tiles) {
      const bool saves_a_team =
          tiles == 1 || ceil_div(all_tiles, tiles) < ceil_div(all_tiles, tiles - 1);
      if (forced_tiles > 0 ? tiles != forced_tiles : !saves_a_team) continue;
      const Candidate candidate = lay_out(problem, device, kernel, tiles);
      if (candidate.microseconds < best.microseconds) best = candidate;
    }
  }
  return best;
}

}  // namespace seqfuse::cuda::lstm
