#include <algorithm>
#include <bit>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {

std::optional<Plan> plan_direct(const Request& request) {
  const WindowProblem& problem = request.problem;
  if (!has_small_offsets(problem)) return std::nullopt;
  const int64_t windows = problem.batch * problem.rows.output * problem.columns.output;
  const int64_t channels = problem.output_channels();

  Plan plan;
  plan.strategy = Strategy::kDirect;
  plan.direct.patches = static_cast<int>(ceil_div(problem.taps() + 1, DirectShape::kTaps));
  constexpr int64_t kAtOnce = DirectShape::kWindowsAtOnce, kThreads = DirectShape::kThreads;
  // With the channels last, a block reads 8 bytes of each pixel, or fewer if that would leave the
  // GPU idle and the windows are too few to share out.
  int64_t least_slots =
      problem.output_channels_last ? std::min<int64_t>(channels, 8 / size_of(problem.dtype)) : 1;
  if (windows <= kThreads * kAtOnce) {
    least_slots =
        std::min(least_slots, 2 * channels * plan.direct.patches / request.device.multiprocessors);
  }
  const int64_t slots = request.overrides.value_or(
      "slots", std::max(least_slots, kThreads / ceil_div(windows, kAtOnce)));
  Team& team = plan.team;
  team.slots = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(slots, 1, kThreads)));
  team.workers = DirectShape::kThreads / team.slots;
  team.groups = ceil_div(channels, team.slots);
  team.channels_last = problem.output_channels_last;
  const int64_t turns = ceil_div(windows, team.workers * kAtOnce);
  const int64_t room = 4 * request.device.multiprocessors / (team.groups * plan.direct.patches);
  team.parts =
      std::clamp<int64_t>(request.overrides.value_or("parts", turns <= 3 ? 1 : room), 1, turns);
  plan.sum_parts = team.parts > 1 ? team.parts : 0;
  return plan;
}

}  // namespace seqfuse::cuda::depthwise_conv
