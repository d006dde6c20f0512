#include "cuda/depthwise_conv/plan.h"

#include <algorithm>

namespace seqfuse::cuda::depthwise_conv {
namespace {

Plan plan_general(const Request& request) {
  const WindowProblem& problem = request.problem;
  const bool swaps = GeneralShape::swaps_axes(problem);
  const Window &rows = swaps ? problem.columns : problem.rows,
               &columns = swaps ? problem.rows : problem.columns;
  Plan plan;
  GeneralShape& shape = plan.general;
  shape.is_wide = !problem.has_small_offsets() || request.overrides.value_or("wide", 0) != 0;
  shape.patches = std::min(rows.tap_step, rows.kernel) *
                  static_cast<int>(ceil_div(ceil_div(int64_t{rows.kernel}, rows.tap_step),
                                            GeneralShape::kTaps)) *
                  ceil_div(columns.kernel, GeneralShape::kColumns);
  const int64_t runs = GeneralShape::runs(rows.output, rows.output_step) * columns.output;
  const int64_t wanted = int64_t{request.device.multiprocessors} * 2048;  // threads
  const int64_t spare =
      problem.batch * problem.output_channels() * runs / ceil_div(wanted, shape.patches);
  const int64_t samples = request.overrides.value_or("samples", std::min(spare, problem.batch));
  shape.samples = static_cast<int>(std::clamp<int64_t>(samples, 1, 8));
  shape.items = ceil_div(problem.batch, shape.samples) * runs;

  Team& team = plan.team = choose_team(request, 1, shape.items, /*is_memory_bound=*/true);
  const int64_t turns = ceil_div(shape.items, team.workers);
  const int64_t parts = ceil_div(2 * wanted, team.groups * shape.patches * Team::kThreads);
  plan.sum_parts = team.parts =
      std::clamp<int64_t>(request.overrides.value_or("parts", parts), 1, turns);
  return plan;
}

// Whether the direct kernels beat `rival`. They spend more on each product, but less on getting
// started, and backward they save one launch or two. The limits are fitted to timings on an H100.
bool is_small(const Request& request, const Plan& direct, Strategy rival) {
  const WindowProblem& problem = request.problem;
  const auto share = [&](const ImageStrides& strides) {  // of a multiprocessor
    return static_cast<double>(problem.batch) * static_cast<double>(strides.sample) /
           request.device.multiprocessors;
  };
  const double inputs = share(problem.input_strides()), outputs = share(problem.output_strides());
  const double products = outputs * static_cast<double>(problem.taps());
  if (request.pass == Pass::kForward) return products + 4 * outputs <= 9'500;
  double limit = problem.columns.stride > 1 ? 28'500 : 19'000;
  if (rival == Strategy::kRolling && problem.multiplier == 1) limit /= 2;
  return products * (direct.sum_parts > 0 ? 2 : 1) + 8 * inputs <= limit;
}

// The share of the best speed that blocks reach when each takes `bytes` of every pixel. Blocks
// drift apart, so a cache line that two of them share is often fetched twice: on an H100, a 3 x 3
// kernel took 399, 305 and 271 us with 32, 64 and 96 bytes.
double locality(int64_t bytes, int64_t pixel_bytes, bool is_memory_bound) {
  if (bytes == pixel_bytes) return 1;
  const int64_t aligned = std::gcd(std::gcd(bytes, pixel_bytes), int64_t{128});
  const auto size = static_cast<double>(bytes);
  const double wasted = is_memory_bound ? static_cast<double>(128 - aligned) / 5 : 0;
  return size / (size + wasted + (aligned < 32 ? 16 : 0));
}

}  // namespace

Team choose_team(const Request& request, int channels_per_slot, int64_t items, bool is_memory_bound,
                 int threads) {
  const bool channels_last = request.problem.output_channels_last;
  const int64_t all_slots = request.problem.output_channels() / channels_per_slot;
  const int64_t slot_bytes = int64_t{channels_per_slot} * size_of(request.problem.dtype);
  const int64_t forced = request.overrides.value_or("slots", 0);
  // Neighbouring workers share cache lines, so a channel has enough of them to span a row.
  const int64_t least_workers =
      std::min({items, ceil_div(request.problem.columns.output, 4), int64_t{kWarpSize}});
  // What more slots must bring: few mean few weights and sums a block.
  constexpr double kGain = 1.025;
  Team best;
  double best_score = -1;
  for (int slots = 1; slots <= std::min<int64_t>(all_slots, threads); ++slots) {
    const bool is_candidate = channels_last ? slots == all_slots || (slots * slot_bytes & 15) == 0
                                            : threads / slots >= least_workers;
    if (forced > 0 && forced <= all_slots ? slots != forced : !is_candidate) continue;
    const Team team{slots, static_cast<int>(std::min<int64_t>(threads / slots, items)),
                    ceil_div(all_slots, slots), 1, channels_last};

    const int64_t lanes =
        team.groups * ceil_div(items, team.workers) * round_up(slots * team.workers, 32);
    double score = static_cast<double>(all_slots * items) / static_cast<double>(lanes);
    if (channels_last)
      score *= locality(slots * slot_bytes, all_slots * slot_bytes, is_memory_bound);
    if (score > best_score * kGain) {
      best = team;
      best_score = score;
    }
    if (best_score * kGain >= 1) break;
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
  if (request.overrides.allows("matrix")) plan = plan_matrix(request);
  if (!plan && request.overrides.allows("lines")) plan = plan_lines(request);
  if (!plan && request.overrides.allows("rolling")) plan = plan_rolling(request);
  if (!plan) plan = plan_general(request);
  const std::optional<Plan> direct =
      request.overrides.allows("direct") ? plan_direct(request) : std::nullopt;
  const bool is_forced = !request.overrides.strategy.empty();
  return direct && (is_forced || is_small(request, *direct, plan->strategy)) ? *direct : *plan;
}

std::string Plan::describe() const {
  const auto field = [](const char* name, int64_t value) {
    return std::string(" ") + name + "=" + std::to_string(value);
  };
  const std::string parts = field("parts", team.parts);
  if (strategy == Strategy::kMatrix) return "matrix" + field("steps", matrix.steps) + parts;
  if (strategy == Strategy::kLines) return "lines" + field("warps", tiles.warps) + parts;
  const std::string block = field("slots", team.slots) + field("workers", team.workers) + parts;
  if (strategy == Strategy::kDirect) return "direct" + field("taps", direct.taps) + block;
  if (strategy == Strategy::kGeneral) return "general" + field("samples", general.samples) + block;
  return "rolling" + field("access", static_cast<int>(shape.access)) + field("share", share) +
         block;
}

}  // namespace seqfuse::cuda::depthwise_conv
