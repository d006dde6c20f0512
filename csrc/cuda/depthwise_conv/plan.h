// Chooses how a depthwise convolution runs on a GPU. docs/depthwise-conv.md explains the
// strategies.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/integer.h"
#include "core/plan_overrides.h"
#include "core/window.h"
#include "cuda/common/device_limits.h"

namespace seqfuse::cuda::depthwise_conv {

enum class Strategy : uint8_t { kGeneral, kLines, kRolling };
enum class Pass : uint8_t { kForward, kBackward };

// How blocks share the work. A block has `slots` x `workers` threads, and a slot is one or two
// channels. The workers of `parts` blocks take a channel's work items in turn.
struct Team {
  static constexpr int kMaxThreads = 128;

  int slots = 1;
  int workers = 1;
  int64_t groups = 1;  // of slots, to cover the channels
  int64_t parts = 1;
  bool channels_last = false;  // whether neighbouring threads differ in slot or in worker
};

// Cells [first, first + count) of an axis, a cell being an output or `stride` inputs, cut into
// `pieces` pieces of `length` cells. With dilation d a piece takes every d-th cell.
struct Cut {
  int first = 0;
  int count = 1;
  int length = 1;
  int pieces = 1;

  SEQFUSE_INLINE int first_cell(int64_t piece, const Window& axis) const {
    const auto phase = static_cast<int>(axis.by_dilation.take_digit(piece));
    return first + phase + static_cast<int>(piece) * length * axis.dilation;
  }
};

// What one load of a rolling kernel holds.
enum class Access : uint8_t { kScalar, kChannelPair, kColumns };

// The compile-time choices of a rolling kernel.
struct RollingShape {
  int kernel = 3;
  int stride = 1;
  Access access = Access::kScalar;
  Pass pass = Pass::kForward;

  constexpr int channels() const { return access == Access::kChannelPair ? 2 : 1; }

  // A thread's cells in each row. Seven suits the usual widths, where registers allow it.
  constexpr int cells() const {
    if (pass == Pass::kBackward) return 4 / stride;
    return kernel > 3 && stride == 1 && access == Access::kScalar ? 7 : 4;
  }

  // The most blocks a multiprocessor holds without spilling registers.
  constexpr int resident_blocks() const {
    if (kernel > 3) return (pass == Pass::kForward ? 4 : 3) - (kernel == 7 ? 1 : 0);
    return (pass == Pass::kForward ? 8 - stride : 5) - (channels() - 1);
  }

  constexpr bool is_built(int element_bytes) const {
    if (access == Access::kChannelPair) return kernel == 3 && element_bytes == 2;
    if (element_bytes == 8) return kernel == 3 && access == Access::kScalar;
    return access == Access::kScalar || kernel == 3 || stride == 1;
  }
};

// The shared memory of a lines kernel: tiles of kChannels rows, a row being one channel's line.
struct LineTiles {
  static constexpr int kChannels = 32;
  static constexpr int kRun = 16;  // neighbouring results of one thread
  static constexpr int kMaxWarps = 12;

  int warps = 1;
  int phase_taps = 1;  // the most taps that one phase of the stride has
  int weight_pitch = 0, window_pitch = 0, result_pitch = 0;
  int shared_bytes = 0;
};

struct Plan {
  static constexpr int kGeneralTaps = 9;  // weight gradients that one thread sums

  Strategy strategy = Strategy::kGeneral;
  Team team;
  Cut rows, columns;      // rolling; lines has columns only
  RollingShape shape;     // rolling
  int prefetch = 0;       // how far ahead L2 is filled: steps for rolling, samples for lines
  LineTiles tiles;        // lines
  int samples = 1;        // general: how many a thread takes at once
  int64_t sum_parts = 0;  // the partial sums of each weight's gradient

  std::string describe() const;
};

// What a planner knows. `alignment` is the least of the data tensors', in bytes.
struct Request {
  WindowProblem problem;
  Pass pass = Pass::kForward;
  int alignment = 16;
  DeviceLimits device;
  PlanOverrides overrides;
};

// A forced strategy that cannot run the problem gives way to the general one.
Plan make_plan(const Request& request);

// The parts of make_plan.
std::optional<Plan> plan_lines(const Request& request);
std::optional<Plan> plan_rolling(const Request& request);
Team choose_team(const Request& request, int channels_per_slot, int64_t items);
Cut cut_cells(int64_t first, int64_t end, int64_t length, int dilation);
bool has_small_coordinates(const WindowProblem& problem);

}  // namespace seqfuse::cuda::depthwise_conv
