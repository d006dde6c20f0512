// How a reduction along axes is spread over a GPU.
#pragma once

#include <string>

#include "core/plan_overrides.h"
#include "core/reduce_backend.h"
#include "cuda/common/device_limits.h"

namespace seqfuse::cuda::reduce {

using namespace seqfuse::reduce;  // NOLINT(google-build-using-namespace)

constexpr int kWordBytes = 16;  // the widest load
constexpr int kBatch = 4;       // the loads that a thread has in flight
constexpr int kThreads = 256;
constexpr int kMostThreads = 1024;
constexpr int kSlabBytes = 32 * 1024;

enum class Strategy : uint8_t {
  kRows,     // the fastest axis is reduced: a slot is one result, and a step one word
  kColumns,  // the fastest axis is kept: a slot is one word of results, and a step one row
  kSlabs,    // a dense (A, R, C) with a small R·C, staged through shared memory
  kStrided,  // anything else, element by element
};

// Each slot gathers all steps. `lanes` threads of a block share a slot's steps, and so do `splits`
// blocks, whose totals a second pass merges.
struct Pass {
  Axes slots, steps;
  int slots_per_block = 1;
  int lanes = 1;
  int splits = 1;
  bool lanes_are_adjacent = false;

  int64_t blocks() const;
};

struct Slabs {
  int64_t count = 0;          // A
  int rows = 0, columns = 0;  // R and C
  int per_block = 0;
  int lanes = 1;  // that share a result
  // Slab a is read from row (a * skew / 128 * skew_rows) & skew_mask on, against bank conflicts.
  int skew = 0, skew_rows = 0, skew_mask = 0;
};

struct Plan {
  Strategy strategy = Strategy::kStrided;
  Pass pass;
  Slabs slabs;
  int64_t run = 0;          // the contiguous elements of a row
  int64_t last_run = 0;     // of columns: the same at the end of the steps' fastest axis
  bool is_aligned = false;  // every run starts on a word, and a reduced one also ends on one
  int64_t totals = 0;       // that each split writes; 0 if there is no second pass
  Pass merge;               // over those totals
};

Plan make_plan(const AxisProblem& problem, const DeviceLimits& limits,
               const PlanOverrides& overrides);

// Merges `count` totals in a row to one result.
Pass plan_merge(int64_t count, const DeviceLimits& limits);

std::string describe(const AxisProblem& problem, const Plan& plan);

}  // namespace seqfuse::cuda::reduce
