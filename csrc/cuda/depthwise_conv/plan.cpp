#include "cuda/depthwise_conv/plan.h"

#include <algorithm>

namespace seqfuse::cuda::depthwise_conv {
namespace {

Plan plan_general(const Request& request) {
  const WindowProblem& problem = request.problem;
  const int64_t pixels = problem.rows.output * problem.columns.output;
  const int64_t full_device = int64_t{request.device.multiprocessors} * 1024;  // threads
  const bool is_large = problem.batch * problem.output_channels() * pixels >= 2 * full_device;
  Plan plan;
  const int64_t samples = problem.batch >= 3 && is_large ? 4 : 1;
  plan.samples = request.overrides.value_or("samples", samples) > 1 ? 4 : 1;

  const int64_t items = ceil_div(problem.batch, plan.samples) * pixels;
  Team& team = plan.team = choose_team(request, 1, items);
  const int64_t threads_a_part =
      team.groups * ceil_div(problem.taps(), Plan::kGeneralTaps) * Team::kMaxThreads;
  team.parts = std::min(ceil_div(2 * full_device, threads_a_part), ceil_div(items, team.workers));
  plan.sum_parts = team.parts =
      std::max<int64_t>(1, request.overrides.value_or("parts", team.parts));
  return plan;
}

}  // namespace

Team choose_team(const Request& request, int channels_per_slot, int64_t items) {
  constexpr int kSectorBytes = 32;
  const int64_t all_slots = request.problem.output_channels() / channels_per_slot;
  const int slot_bytes = channels_per_slot * size_of(request.problem.dtype);
  const int64_t forced = request.overrides.value_or("slots", 0);
  Team best;
  double best_score = -1;
  for (int slots = 1; slots <= std::min<int64_t>(all_slots, Team::kMaxThreads); ++slots) {
    const Team team{slots, static_cast<int>(std::min<int64_t>(Team::kMaxThreads / slots, items)),
                    ceil_div(all_slots, slots), 1, request.problem.output_channels_last};
    if (slots == forced) return team;
    // The share of threads that have work, less a charge for short runs of memory.
    double score = static_cast<double>(all_slots * items) /
                   static_cast<double>(team.groups * ceil_div(items, team.workers));
    if (team.channels_last && slots < all_slots) {
      const int bytes = slots * slot_bytes;
      score *= (bytes % kSectorBytes == 0 ? 1 : 0.5) * std::min(bytes, 128) /
               (std::min(bytes, 128) + 8.0) * (136.0 / 128);
    }
    if (score > best_score * 1.02) {
      best = team;
      best_score = score;
    }
  }
  return best;
}

Cut cut_cells(int64_t first, int64_t end, int64_t length, int dilation) {
  const int64_t count = end - first;
  const int64_t pieces = ceil_div(ceil_div(count, dilation), length) * dilation;
  return {static_cast<int>(first), static_cast<int>(count), static_cast<int>(length),
          static_cast<int>(pieces)};
}

// The tuned kernels keep coordinates, and steps in bytes, in 32 bits.
bool has_small_coordinates(const WindowProblem& problem) {
  constexpr int64_t kLimit = 1 << 27;
  for (const Window* axis : {&problem.rows, &problem.columns}) {
    const int64_t step = int64_t{axis->stride} * axis->dilation;
    if (std::max({axis->input, axis->output * problem.multiplier, int64_t{axis->padding}}) >=
        kLimit)
      return false;
    if (step > 4096 || step * problem.output_channels() >= kLimit) return false;
  }
  const int64_t width = std::max(problem.columns.input, problem.columns.output);
  const int64_t row_step = width * problem.output_channels() * problem.rows.dilation;
  return problem.batch < kLimit && (problem.rows.is_trivial() || row_step < kLimit / 8);
}

Plan make_plan(const Request& request) {
  std::optional<Plan> plan;
  if (request.overrides.allows("lines")) plan = plan_lines(request);
  if (!plan && request.overrides.allows("rolling")) plan = plan_rolling(request);
  return plan ? *plan : plan_general(request);
}

std::string Plan::describe() const {
  const auto field = [](const char* name, int64_t value) {
    return std::string(" ") + name + "=" + std::to_string(value);
  };
  const std::string parts = field("parts", team.parts);
  if (strategy == Strategy::kLines) return "lines" + field("warps", tiles.warps) + parts;
  const std::string block = field("slots", team.slots) + field("workers", team.workers) + parts;
  if (strategy == Strategy::kGeneral) return "general" + field("samples", samples) + block;
  return "rolling" + field("access", static_cast<int>(shape.access)) + field("bands", rows.pieces) +
         block;
}

}  // namespace seqfuse::cuda::depthwise_conv
