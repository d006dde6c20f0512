#include <algorithm>
#include <limits>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

bool can_run(const Request& request) {
  const WindowProblem& problem = request.problem;
  const bool moves_vectors = problem.input_channels_last || problem.output_channels_last;
  if (moves_vectors && (problem.channels % 8 != 0 || request.alignment < 16)) return false;
  return request.device.architecture >= 80 && size_of(problem.dtype) == 2 &&
         problem.rows.is_trivial() && problem.columns.stride == 1 && problem.multiplier == 1 &&
         has_small_coordinates(problem);
}

// Backward, the cells cover every input, and moved on to start at 0 also every output.
Cut cut_line(const Window& axis, Pass pass) {
  if (pass == Pass::kForward) return cut_cells(0, axis.output, MatrixShape::kCells, 1);
  const int64_t origin = axis.position(0, axis.kernel - 1), first = std::min<int64_t>(0, -origin);
  return cut_cells(first, std::max(axis.output + first, axis.input - origin), MatrixShape::kCells,
                   1);
}

}  // namespace

std::optional<Plan> plan_matrix(const Request& request) {
  if (!can_run(request)) return std::nullopt;
  const WindowProblem& problem = request.problem;
  const Window& axis = problem.columns;
  const int64_t needed = ceil_div(int64_t{axis.kernel - 1} * axis.dilation + 8, 16);
  const auto* steps = std::ranges::lower_bound(MatrixShape::kStepChoices, needed);
  if (steps == MatrixShape::kStepChoices.end()) return std::nullopt;
  // Short lines leave the tiles empty, unless a wide kernel makes up for it.
  const bool is_worthwhile =
      problem.channels >= 8 && axis.output * (axis.kernel + 32) >= 4300 + 300 * *steps;
  if (request.overrides.strategy.empty() && !is_worthwhile) return std::nullopt;

  Plan plan;
  plan.strategy = Strategy::kMatrix;
  plan.matrix = {*steps, request.pass};
  plan.columns = cut_line(axis, request.pass);
  const int64_t items = problem.batch * plan.columns.pieces;
  if (items > 1 << 30 || plan.matrix.shared_bytes() > request.device.shared_bytes_per_block)
    return std::nullopt;
  Team& team = plan.team;
  team.groups = ceil_div(problem.channels, MatrixShape::kChannels);
  const int64_t resident = int64_t{request.device.multiprocessors} * plan.matrix.resident_blocks();
  int64_t best = std::numeric_limits<int64_t>::max();
  for (int64_t waves = 1; waves <= 4; ++waves) {
    const int64_t turns = ceil_div(items, std::max<int64_t>(1, waves * resident / team.groups));
    const int64_t parts = ceil_div(items, turns);
    const int64_t cost = ceil_div(parts * team.groups, resident) * (turns + 2);
    if (cost < best) {
      best = cost;
      team.parts = parts;
    }
  }
  // Tensor cores round their sums towards zero, which only a long chain would show.
  team.parts =
      std::clamp(request.overrides.value_or("parts", team.parts), ceil_div(items, 512), items);
  plan.sum_parts = team.parts;
  return plan;
}

}  // namespace seqfuse::cuda::depthwise_conv
