#include <algorithm>
#include <limits>

#include "cuda/depthwise_conv/plan.h"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kRun = LineTiles::kRun;

// An odd number of quads, so that the lanes' 16-byte loads fall in different banks.
int pitch_for(int columns) { return 4 * (ceil_div(columns, 4) | 1); }

LineTiles lay_out_tiles(const Request& request, int warps) {
  const Window& axis = request.problem.columns;
  LineTiles tiles{warps, ceil_div(axis.kernel, axis.stride)};
  tiles.by_kernel = Divisor(axis.kernel);
  tiles.weight_pitch = pitch_for(tiles.phase_taps);
  tiles.window_pitch = pitch_for(warps * kRun + round_up(tiles.phase_taps, kRun));
  tiles.result_pitch = pitch_for(warps * kRun);
  int columns = axis.stride * tiles.weight_pitch;
  if (request.pass == Pass::kForward) {
    columns += axis.stride * tiles.window_pitch;
    if (!request.problem.output_channels_last) columns += tiles.result_pitch;
  } else {
    columns += tiles.window_pitch + axis.stride * tiles.result_pitch;
    if (!request.problem.input_channels_last) columns += axis.stride * tiles.result_pitch;
  }
  const int real_bytes = std::max(4, size_of(request.problem.dtype));
  tiles.shared_bytes = columns * LineTiles::kChannels * real_bytes;
  return tiles;
}

// Forward, the cells are the outputs. Backward, cell c is the `stride` inputs under the last taps
// of window c; the cells cover every input, and with the windows that follow them every output.
Cut cut_line(const Request& request, const LineTiles& tiles) {
  const Window& axis = request.problem.columns;
  int64_t first = 0;
  int64_t end = axis.output;
  if (request.pass == Pass::kBackward) {
    const int64_t origin = axis.position(0, axis.kernel - axis.stride);
    first = std::min(first, floor_div(-origin, axis.stride));
    end = std::max({end - int64_t{tiles.phase_taps - 1} * axis.dilation,
                    -floor_div(origin - axis.input, axis.stride), first + 1});
  }
  return cut_cells(first, end, int64_t{tiles.warps} * kRun, axis.dilation);
}

// Whether the tiles are filled, and read from memory, well enough to beat the general kernels.
bool is_worthwhile(const WindowProblem& problem, Pass pass) {
  const Window& axis = problem.columns;
  // A short kernel reads each input too seldom to repay the staging, unless that also transposes it
  // or serves all the gradients.
  if (axis.kernel <= 5 && problem.input_channels_last == problem.output_channels_last &&
      (pass == Pass::kForward ? problem.input_channels_last || axis.stride > 1
                              : !problem.input_channels_last && problem.multiplier > 1)) {
    return false;
  }
  const int64_t tiles = problem.batch * ceil_div(problem.channels, LineTiles::kChannels) *
                        problem.multiplier * ceil_div(axis.output, 8 * kRun * axis.dilation);
  if (tiles <= 256 / axis.dilation) return true;  // The GPU has room to waste.
  if (problem.channels < 8 || axis.output < int64_t{kRun} * axis.dilation) return false;
  const bool channels_last = problem.input_channels_last && problem.output_channels_last;
  return channels_last || 2 * axis.dilation <= axis.kernel + 1;
}

}  // namespace

std::optional<Plan> plan_lines(const Request& request) {
  const WindowProblem& problem = request.problem;
  const Window& axis = problem.columns;
  if (!problem.rows.is_trivial() || !has_small_coordinates(problem)) return std::nullopt;
  if (axis.kernel > LineTiles::kMaxWarps * kRun || axis.stride > 4) return std::nullopt;
  if (axis.stride > 1 && axis.dilation > 1) return std::nullopt;
  if (request.overrides.strategy.empty() && !is_worthwhile(problem, request.pass))
    return std::nullopt;

  // Backward, a warp keeps kRun taps of one phase, so the warps must cover all of them.
  const int tap_runs = axis.stride * ceil_div(ceil_div(axis.kernel, axis.stride), kRun);
  const bool is_backward = request.pass == Pass::kBackward;
  const int64_t forced_warps = request.overrides.value_or("warps", 0);
  std::optional<Plan> best;
  double best_cost = std::numeric_limits<double>::max();
  for (int warps = is_backward ? tap_runs : 1; warps <= LineTiles::kMaxWarps; ++warps) {
    Plan plan;
    plan.strategy = Strategy::kLines;
    plan.tiles = lay_out_tiles(request, warps);
    if (plan.tiles.shared_bytes > request.device.shared_bytes_per_block) break;
    plan.columns = cut_line(request, plan.tiles);
    Team& team = plan.team;
    team.groups = ceil_div(problem.channels, LineTiles::kChannels) * problem.multiplier;
    const int64_t blocks_a_part = team.groups * plan.columns.pieces;
    if (blocks_a_part > std::numeric_limits<int>::max() / 2) continue;
    const int resident = std::clamp(
        request.device.shared_bytes_per_multiprocessor / (plan.tiles.shared_bytes + 1024), 1,
        2 * LineTiles::kMaxWarps / warps);
    const int64_t wave = int64_t{request.device.multiprocessors} * resident;

    // Instructions of a warp for one sample: moving a run costs about as much as 12 taps.
    const double staging = 12 + 6.0 * plan.tiles.phase_taps / (warps * kRun);
    const int slices = warps / tap_runs;
    const double sums = is_backward ? 6 + 1.0 * kRun * warps / slices : 0;
    const double sample = axis.kernel + axis.stride * staging + sums;
    for (int64_t waves = 1; waves <= 4; ++waves) {
      const int64_t most = std::clamp<int64_t>(waves * wave / blocks_a_part, 1, problem.batch);
      const int64_t turns = ceil_div(problem.batch, most);
      const int64_t parts = ceil_div(problem.batch, turns);
      const int64_t blocks = ceil_div(parts * blocks_a_part, request.device.multiprocessors);
      // Warps on a multiprocessor share it; each round of resident blocks also waits for memory.
      const int64_t load =
          blocks * (warps + round_up(warps, 4)) / 2 + 8 * ceil_div(blocks, resident);
      double cost = static_cast<double>(load) * (static_cast<double>(turns) * sample + 20);
      // A block's threads share the chores of loading its weights and writing its sums.
      cost += 80.0 * axis.kernel / warps * static_cast<double>(ceil_div(blocks, resident));
      if (warps == forced_warps) cost *= 1e-6;
      if (cost >= best_cost) continue;
      team.parts =
          std::clamp<int64_t>(request.overrides.value_or("parts", parts), 1, problem.batch);
      plan.sum_parts = team.parts * plan.columns.pieces;
      plan.prefetch = static_cast<int>(request.overrides.value_or("prefetch", 1));
      best = plan;
      best_cost = cost;
    }
  }
  return best;
}

}  // namespace seqfuse::cuda::depthwise_conv
