#include <algorithm>
#include <limits>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

bool is_tuned(const Window& axis, const Window& other) {
  return (axis.kernel == 3 || axis.kernel == 5 || axis.kernel == 7) &&
         axis.kernel == other.kernel && axis.stride == other.stride &&
         (axis.stride == 1 || (axis.stride == 2 && axis.dilation == 1));
}

Access choose_access(const Request& request, RollingShape shape) {
  const WindowProblem& problem = request.problem;
  const int bytes = size_of(problem.dtype);
  shape.access = problem.input_channels_last ? Access::kChannelPair : Access::kColumns;
  if (!shape.is_built(bytes) || request.overrides.value_or("access", 1) == 0) {
    return Access::kScalar;
  }
  const Window& axis = problem.columns;
  const bool fits = problem.input_channels_last
                        ? problem.channels % 2 == 0 && problem.multiplier == 1
                        : axis.dilation == 1 && axis.padding == axis.kernel / 2 &&
                              axis.output % shape.cells() == 0 &&
                              axis.input == axis.output * axis.stride;
  return fits && request.alignment >= 16 ? shape.access : Access::kScalar;
}

// Forward, the cells are the outputs. Backward they must also cover every input, and cell c starts
// at the middle tap of window c.
Cut cut_axis(const Window& axis, Pass pass, int64_t pieces, int64_t length) {
  int64_t first = 0;
  int64_t end = axis.output;
  if (pass == Pass::kBackward) {
    const int64_t origin = axis.position(0, axis.kernel / 2);
    first = std::min(first, floor_div(-origin, axis.stride));
    end = std::max(end, -floor_div(origin - axis.input, axis.stride));
  }
  if (length == 0) length = ceil_div(ceil_div(end - first, axis.dilation), pieces);
  return cut_cells(first, end, length, axis.dilation);
}

// Fills in the team for `plan.rows`, and estimates the time in steps of a full device.
double assign_work(const Request& request, Plan& plan) {
  const int64_t items = request.problem.batch * plan.rows.pieces * plan.columns.pieces;
  Team& team = plan.team = choose_team(request, plan.shape.channels(), items);
  const int64_t resident = int64_t{request.device.multiprocessors} * plan.shape.resident_blocks();
  const int64_t turns = ceil_div(items, team.workers);
  const int halo = (plan.shape.kernel - 1) / plan.shape.stride;
  const int64_t waves = request.overrides.value_or("waves", 4);
  double best = std::numeric_limits<double>::max();
  for (int64_t wave = 1; wave <= waves; ++wave) {
    const int64_t most_parts = std::clamp<int64_t>(wave * resident / team.groups, 1, turns);
    const int64_t turns_each = ceil_div(turns, most_parts);
    const int64_t parts = ceil_div(turns, turns_each);
    // A block spends about three steps on its weights and sums, and one on starting each item.
    const auto steps = static_cast<double>(ceil_div(parts * team.groups, resident) *
                                           (3 + turns_each * (1 + halo + plan.rows.length)));
    if (steps < best) {
      best = steps;
      team.parts = parts;
    }
  }
  team.parts = std::clamp<int64_t>(request.overrides.value_or("parts", team.parts), 1, turns);
  return best;
}

}  // namespace

std::optional<Plan> plan_rolling(const Request& request) {
  const WindowProblem& problem = request.problem;
  const Window& rows = problem.rows;
  if (!is_tuned(rows, problem.columns) || !is_tuned(problem.columns, rows)) return std::nullopt;
  if (!has_small_coordinates(problem)) return std::nullopt;
  Plan plan;
  plan.strategy = Strategy::kRolling;
  plan.shape = {rows.kernel, rows.stride, Access::kScalar, request.pass};
  if (!plan.shape.is_built(size_of(problem.dtype))) return std::nullopt;
  plan.shape.access = choose_access(request, plan.shape);
  plan.columns = cut_axis(problem.columns, request.pass, 0, plan.shape.cells());
  plan.prefetch = static_cast<int>(std::min<int64_t>(request.overrides.value_or("prefetch", 2), 6));

  // More bands even out the load, but each reads the rows around it again.
  const int64_t forced_bands = request.overrides.value_or("bands", 0);
  std::optional<Plan> best;
  double best_steps = std::numeric_limits<double>::max();
  for (int64_t bands = 1; plan.rows.length > 2 || bands == 1; bands += ceil_div(bands, 3)) {
    plan.rows = cut_axis(rows, request.pass, forced_bands > 0 ? forced_bands : bands, 0);
    if (int64_t{plan.rows.pieces} * plan.columns.pieces > (1 << 30) / problem.batch) break;
    const double steps = assign_work(request, plan);
    plan.sum_parts = plan.team.parts;
    if (steps < best_steps) {
      best = plan;
      best_steps = steps;
    }
    if (forced_bands > 0) break;
  }
  return best;
}

}  // namespace seqfuse::cuda::depthwise_conv
