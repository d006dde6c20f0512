#include <algorithm>
#include <limits>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kThreads = DirectShape::kThreads, kAtOnce = DirectShape::kWindowsAtOnce;

// Roughly the cycles that the sums of the weight and the bias take.
int64_t cycles(const Request& request, const Plan& plan, int64_t turns) {
  constexpr int kChores = 700, kSecondLaunch = 3500;
  const Team& team = plan.team;
  const int taps = plan.direct.taps;
  // For one window of each thread, a block waits for its instructions or for its cache lines.
  const int64_t pixel_bytes = request.problem.output_channels() * size_of(request.problem.dtype);
  const int64_t lines = team.channels_last ? ceil_div(kWarpSize, team.slots) *
                                                 std::min<int64_t>(pixel_bytes, 128) / 128
                                           : 1;
  const int64_t window =
      std::max<int64_t>(140 + 72 * taps, lines * (taps + 1) * kThreads / kWarpSize);
  const int64_t waves =
      ceil_div(team.groups * team.parts * plan.direct.patches, request.device.multiprocessors);
  return waves * (ceil_div(turns, team.parts) * kAtOnce * window + kChores) +
         (team.parts > 1 ? kSecondLaunch : 0);
}

}  // namespace

std::optional<Plan> plan_direct(const Request& request) {
  const WindowProblem& problem = request.problem;
  if (!problem.has_small_offsets()) return std::nullopt;
  Plan plan;
  plan.strategy = Strategy::kDirect;
  if (request.pass == Pass::kForward) return plan;

  const PlanOverrides& forced = request.overrides;
  const int64_t windows = problem.batch * problem.rows.output * problem.columns.output;
  std::optional<Plan> best;
  int64_t best_cycles = std::numeric_limits<int64_t>::max();
  for (const int taps : {1, DirectShape::kMostTaps}) {
    plan.direct = {taps, static_cast<int>(ceil_div(problem.taps() + 1, taps))};
    for (int slots = 1; slots <= kThreads; slots *= 2) {
      if (forced.value_or("taps", taps) != taps || forced.value_or("slots", slots) != slots)
        continue;
      Team& team = plan.team = {slots, kThreads / slots, ceil_div(problem.output_channels(), slots),
                                1, problem.output_channels_last};
      const int64_t turns = ceil_div(windows, team.workers * kAtOnce);
      const int64_t room = request.device.multiprocessors / (team.groups * plan.direct.patches);
      for (const int64_t parts : {int64_t{1}, room}) {
        team.parts = std::clamp<int64_t>(forced.value_or("parts", parts), 1, turns);
        plan.sum_parts = team.parts > 1 ? team.parts : 0;
        if (const int64_t cost = cycles(request, plan, turns); cost < best_cycles) {
          best = plan;
          best_cycles = cost;
        }
      }
    }
  }
  return best;
}

}  // namespace seqfuse::cuda::depthwise_conv
