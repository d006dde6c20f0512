#include "cuda/recurrent/persistent/plan.h"

#include <algorithm>
#include <climits>

#include "core/integer.h"
#include "cuda/recurrent/plan_costs.h"

namespace seqfuse::cuda::recurrent {
namespace {

constexpr int kMostTiles = 64;
constexpr int64_t kSmallTableBytes = 64 << 20;

bool can_be_persistent(const Problem& problem, const Device& device) {
  const int64_t places = problem.steps * round_up(problem.batch, kTile) * problem.directions;
  // The table of turns has 16 bytes a place, also where a packed batch has no frame.
  const int64_t table_bytes = 16 * places, gate_bytes = 2 * problem.frames * problem.cell.sums() *
                                                        problem.directions * problem.padded_hidden;
  return problem.dtype != Dtype::kFloat64 &&
         (device.limits.architecture >= 80 || problem.dtype != Dtype::kBFloat16) &&
         places * problem.padded_hidden <= std::numeric_limits<uint32_t>::max() &&
         table_bytes <= std::max(gate_bytes, kSmallTableBytes);
}

Plan lay_out(const Problem& problem, const Device& device, const CostModel& model,
             const PersistentKernel& kernel, int tiles, int members) {
  const bool is_cluster = kernel.exchange == Exchange::kCluster;
  Plan plan{Strategy::kPersistent, &kernel};
  plan.blocks = std::max<int>(ceil_div(problem.padded_hidden, kernel.units), is_cluster ? 2 : 1);
  plan.groups = int(ceil_div(problem.batch, members * tiles));
  plan.members = members;
  plan.tiles = tiles;
  plan.shared_bytes = kernel.fixed_shared_bytes + tiles * kernel.tile_shared_bytes;
  if (plan.shared_bytes > device.limits.shared_bytes_per_block) return {};

  const int most_stacked = std::min(
      {kernel.blocks_per_multiprocessor,
       device.limits.shared_bytes_per_multiprocessor / (plan.shared_bytes + kReservedSharedBytes),
       is_cluster ? kMostStacked : INT_MAX});
  const auto resident = [&](int stacked) {
    return device.resident_teams(kernel.exchange, plan.blocks, stacked);
  };
  const auto wave = [&](int teams) {
    int stacked = 1;
    while (resident(stacked) < teams) ++stacked;
    return model.wave(problem, plan, teams, stacked);
  };
  const int teams = plan.groups * problem.directions, room = resident(most_stacked);
  if (room == 0) return {};
  const int waves = ceil_div(teams, room);
  plan.microseconds = model.around_teams(problem, kernel.exchange);
  // Polled teams take a launch for each wave. Others start as the device has room.
  if (kernel.exchange == Exchange::kPolled) {
    plan.teams_of_launch = ceil_div(teams, waves);
    plan.microseconds += waves * wave(plan.teams_of_launch);
  } else {
    plan.teams_of_launch = teams;
    plan.microseconds += (waves - 1) * wave(room) + wave(teams - (waves - 1) * room);
  }
  return plan;
}

bool fits(const Problem& problem, const PersistentKernel& kernel) {
  // The widest blocks only pay where those of 32 units would make a cluster of more than 8.
  if (kernel.exchange == Exchange::kCluster && kernel.units > 32 &&
      problem.padded_hidden <= 8 * 32L)
    return false;
  return kernel.is_exact == problem.needs_exact_products() &&
         problem.padded_hidden > kernel.min_hidden &&
         round_up(problem.padded_hidden, kernel.units) <= kernel.max_hidden;
}

// Thin tiles spread a small batch over more teams, each of which sends fewer packets. Backward,
// that only helps float32 in a cluster of narrow blocks, whose threads send pairs of sequences;
// three pairs are slower than four.
bool sends_less(const Problem& problem, const PersistentKernel& kernel, int members) {
  return problem.pass == Pass::kForward ||
         (kernel.exchange == Exchange::kCluster && kernel.units <= 32 &&
          problem.dtype == Dtype::kFloat32 && (members == 2 || members == 4));
}

}  // namespace

Plan best_persistent(const Problem& problem, const Device& device, const PlanOverrides& overrides,
                     const CostModel& model) {
  Plan best;
  if (!can_be_persistent(problem, device)) return best;
  const int64_t all_tiles = ceil_div(problem.batch, kTile);
  const int most_tiles = int(std::min<int64_t>(all_tiles, kMostTiles));
  const int forced_tiles = int(std::min<int64_t>(overrides.value_or("tiles", 0), most_tiles));
  const int64_t forced_members = overrides.value_or("members", 0);
  for (const PersistentKernel& kernel :
       persistent_kernels(problem.cell.kind, problem.pass, problem.dtype)) {
    if (!fits(problem, kernel) || !overrides.allows(name_of(kernel.exchange)) ||
        overrides.value_or("units", kernel.units) != kernel.units) {
      continue;
    }
    const auto consider = [&](int tiles, int members) {
      const Plan candidate = lay_out(problem, device, model, kernel, tiles, members);
      if (candidate.microseconds < best.microseconds) best = candidate;
    };
    if (kernel.exchange == Exchange::kSolo) {
      consider(1, kPair);
      continue;
    }
    for (int tiles = 1; tiles <= most_tiles && forced_members % kTile == 0; ++tiles) {
      const bool saves_a_team =
          tiles == 1 || ceil_div(all_tiles, tiles) < ceil_div(all_tiles, tiles - 1);
      if (forced_tiles > 0 ? tiles == forced_tiles : saves_a_team) consider(tiles, kTile);
    }
    for (int members = 1; members < kTile && members <= 2 * problem.batch; ++members) {
      const bool has_room =
          ceil_div(problem.batch, members) * problem.directions <= device.limits.multiprocessors;
      const bool is_wanted =
          forced_members > 0 ? members == forced_members : has_room && forced_tiles == 0;
      if (is_wanted && sends_less(problem, kernel, members)) consider(1, members);
    }
  }
  return best;
}

}  // namespace seqfuse::cuda::recurrent
