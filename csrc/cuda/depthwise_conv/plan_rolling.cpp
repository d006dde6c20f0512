#include <algorithm>
#include <limits>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

bool is_tuned(const Window& axis, const Window& other) {
  return axis.kernel % 2 == 1 && axis.kernel <= 7 && axis.kernel == other.kernel &&
         axis.stride == other.stride &&
         (axis.stride == 1 || (axis.stride == 2 && axis.dilation == 1));
}

bool allows(const Request& request, const RollingShape& shape) {
  const WindowProblem& problem = request.problem;
  const Window& axis = problem.columns;
  if (!shape.is_built(size_of(problem.dtype)) || request.alignment < 16) return false;
  if (shape.access == Access::kChannelPair) {
    return problem.input_channels_last && problem.channels % 2 == 0 && problem.multiplier == 1;
  }
  return !problem.input_channels_last && axis.dilation == 1 && axis.padding == axis.kernel / 2 &&
         axis.input == axis.output * axis.stride &&
         axis.output % (shape.access == Access::kColumns ? shape.cells() : 2) == 0;
}

Access choose_access(const Request& request, RollingShape shape) {
  if (request.overrides.value_or("access", 1) == 0) return Access::kScalar;
  for (const Access access : {Access::kChannelPair, Access::kColumns, Access::kColumnPair}) {
    shape.access = access;
    if (allows(request, shape)) return access;
  }
  return Access::kScalar;
}

// In contiguous planes, narrow loads leave a warp's lanes far apart, and more so in short rows. The
// general kernels' lanes are neighbours, so they win unless there is much to compute.
bool is_worthwhile(const WindowProblem& problem, const RollingShape& shape) {
  if (problem.input_channels_last || shape.access == Access::kColumns ||
      problem.dtype == Dtype::kFloat64)
    return true;
  const int64_t width = problem.columns.output;
  if (shape.pass == Pass::kBackward)
    return shape.kernel >= shape.stride && (shape.kernel > 3 || width > 8);
  if (shape.kernel <= 2 * shape.stride + 1) return width > 32 && problem.rows.dilation > 1;
  return width > 32 || shape.access != Access::kScalar;
}

// Forward, the cells are the outputs. Backward they must also cover every input, and cell c starts
// at the middle tap of window c.
Cut cut_axis(const Window& axis, Pass pass, std::optional<int64_t> length) {
  int64_t first = 0;
  int64_t end = axis.output;
  if (pass == Pass::kBackward) {
    const int64_t origin = axis.position(0, axis.kernel / 2);
    first = std::min(first, floor_div(-origin, axis.stride));
    end = std::max(end, -floor_div(origin - axis.input, axis.stride));
  }
  return cut_cells(first, end, length.value_or(ceil_div(end - first, axis.dilation)),
                   axis.dilation);
}

// Bound by memory, short blocks that all start at the same rows are better: they stay in step, and
// so share cache lines. But a block takes as long alone as among others, so no wave may be thin.
int64_t short_share(const Plan& plan, int64_t all, int64_t resident) {
  const Team& team = plan.team;
  const bool is_forward = plan.shape.pass == Pass::kForward;
  int64_t band = is_forward ? 14 : 28;
  if (team.slots * team.workers > Team::kThreads || (!is_forward && plan.shape.channels() == 2))
    band = 56;
  const int64_t rows = plan.rows.length;
  const int64_t share = rows >= band ? ceil_div(rows, ceil_div(rows, band)) : band / rows * rows;
  const int64_t blocks = ceil_div(all, share) * team.groups, full_waves = blocks / resident;
  if (full_waves == 0 || 100 * blocks >= 87 * round_up(blocks, resident)) return share;
  return ceil_div(all, std::max<int64_t>(1, full_waves * resident / team.groups));
}

// Each part takes so many of the `turns` x `rows` that a team's workers have to walk. Every cut
// costs the rows around it again, and every part about three steps for its weights and sums.
int64_t choose_share(const Request& request, const Plan& plan, int64_t turns) {
  const RollingShape& shape = plan.shape;
  const int64_t rows = plan.rows.length, all = turns * rows;
  const int64_t resident = int64_t{request.device.multiprocessors} *
                           (shape.resident_threads(size_of(request.problem.dtype)) /
                            round_up(plan.team.slots * plan.team.workers, 32));
  const int64_t halo = (shape.kernel - 1) / shape.stride;
  int64_t best = all;
  int64_t best_steps = std::numeric_limits<int64_t>::max();
  for (int64_t wave = 1; wave <= 4; ++wave) {
    const int64_t parts = std::max<int64_t>(1, wave * resident / plan.team.groups);
    const int64_t even = std::max(ceil_div(all, parts), halo / 2 + 1);
    const int64_t aligned = even >= rows ? round_up(even, rows) : ceil_div(rows, rows / even);
    for (const int64_t share : {aligned, even}) {
      const int64_t strips =
          ceil_div(share, rows) + (share % rows == 0 || rows % share == 0 ? 0 : 1);
      const int64_t steps = ceil_div(ceil_div(all, share) * plan.team.groups, resident) *
                            (3 + share + strips * (1 + halo / 2));
      if (steps < best_steps) {
        best = share;
        best_steps = steps;
      }
    }
  }
  if (shape.kernel <= 3) best = std::min(best, short_share(plan, all, resident));
  return std::clamp<int64_t>(request.overrides.value_or("share", best), 1, all);
}

}  // namespace

std::optional<Plan> plan_rolling(const Request& request) {
  const WindowProblem& problem = request.problem;
  const Window& rows = problem.rows;
  if (!is_tuned(rows, problem.columns) || !is_tuned(problem.columns, rows)) return std::nullopt;
  if (rows.is_trivial() || !has_small_coordinates(problem)) return std::nullopt;
  if (problem.input_channels_last != problem.output_channels_last) return std::nullopt;
  Plan plan;
  plan.strategy = Strategy::kRolling;
  plan.shape = {rows.kernel, rows.stride, Access::kScalar, request.pass};
  if (!plan.shape.is_built(size_of(problem.dtype))) return std::nullopt;
  plan.shape.access = choose_access(request, plan.shape);
  if (request.overrides.strategy.empty() && !is_worthwhile(problem, plan.shape))
    return std::nullopt;
  plan.rows = cut_axis(rows, request.pass, std::nullopt);
  plan.columns = cut_axis(problem.columns, request.pass, plan.shape.cells());
  const bool is_large = problem.batch * problem.input_strides().sample >= 16 << 20;
  const bool is_wide = request.overrides.value_or("wide", is_large ? 1 : 0) != 0;
  const int threads = is_wide ? plan.shape.max_threads() : Team::kThreads;
  // Further ahead, lines are evicted before their use.
  int ahead = threads > Team::kThreads && request.pass == Pass::kForward ? 2 / rows.stride : 1;
  if (rows.kernel < rows.stride) ahead = 0;  // It would fetch the rows between the windows too.
  plan.prefetch =
      static_cast<int>(std::min<int64_t>(request.overrides.value_or("prefetch", ahead), 6));

  const int64_t strips = int64_t{plan.rows.pieces} * plan.columns.pieces;  // of a plane
  if (strips > (1 << 30) / problem.batch / plan.rows.length) return std::nullopt;
  plan.team = choose_team(request, plan.shape.channels(), problem.batch * strips, rows.kernel <= 3,
                          threads);
  const int64_t turns = ceil_div(problem.batch * strips, plan.team.workers);
  plan.share = static_cast<int>(choose_share(request, plan, turns));
  plan.sum_parts = plan.team.parts = ceil_div(turns * plan.rows.length, plan.share);
  return plan;
}

}  // namespace seqfuse::cuda::depthwise_conv
