// How a reduction along axes is spread over a GPU.
#pragma once

#include <string>

#include "core/plan_overrides.h"
#include "core/reduce_problems.h"
#include "cuda/common/device_limits.h"

namespace seqfuse::cuda::reduce {

using namespace seqfuse::reduce;  // NOLINT(google-build-using-namespace)

constexpr int kThreads = 256, kMostThreads = 1024;
constexpr int kWordBytes = 16;      // the widest load
constexpr int kBatch = 4;           // the words, or totals, that a thread has in flight
constexpr int kStripe = 16;         // the single elements that it has
constexpr int kLooseElements = 16;  // around the whole words of a run, at most
constexpr int kFewestRaggedLanes = 8;
constexpr int kMostThinRows = 32;

// Each slot, which is one result, gathers all steps. They are shared by `near` neighbours in a
// warp, by `far` such groups of a block, and by `splits` blocks, whose totals meet in a second
// pass.
struct Partition {
  Axes slots, steps;
  int near = 1;  // a power of two; above 1, a block has whole warps
  int slots_per_block = 1, far = 1, splits = 1;
};

enum class Strategy : uint8_t {
  kRows,     // the fastest axis is reduced, and a step is one word
  kStrided,  // any layout: a step is one Stripe
  kThin,     // few elements to each result, and no Partition
};

// Up to kStripe elements, evenly spaced along the fastest or the slowest reduced axis.
struct Stripe {
  int64_t spacing_bytes;
  // Steps have one element more than `items` if their position on the fastest axis, or else their
  // whole index, is below this.
  int64_t longer;
  int items;
  bool is_on_slowest;
};

// The strided kernel's blocks on a multiprocessor, as its registers allow.
constexpr int resident_strided(int element_bytes, bool has_more_totals) {
  if (element_bytes == 8) return 3;
  return has_more_totals ? 4 : 6;
}

struct Plan {
  Strategy strategy;
  Partition partition = {};
  int64_t ragged_run = 0;  // of rows: a slot's elements, if they are not whole, aligned words
  Stripe stripe = {};
  bool has_pairs = false;  // a slot is two neighbouring results, of 16-bit elements
};

// A forced strategy that cannot take the problem gives way to kStrided.
Plan make_plan(const AxisProblem& problem, const DeviceLimits& limits, const PlanOverrides& forced);

// For sum_differences, whose step is one element.
Partition plan_differences(const AxisProblem& layout, const DeviceLimits& limits);
// The second pass, over totals of shape (splits, results).
Partition plan_merge(int64_t results, int64_t splits, const DeviceLimits& limits);

// Refuses more blocks than a grid can have.
unsigned grid_size(int64_t blocks);

std::string describe(const AxisProblem& problem, const Plan& plan);

}  // namespace seqfuse::cuda::reduce
