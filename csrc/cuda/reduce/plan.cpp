// The thresholds are measured on an H200, over random shapes.
#include "cuda/reduce/plan.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <sstream>

#include "core/integer.h"

namespace seqfuse::cuda::reduce {
namespace {

// The least power of two that reaches `value`, or else `most`, which is one.
int ceil_power(int64_t value, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(value, 1, most))));
}

// Whether each `width` neighbours along the fastest of `axes` are one aligned load.
bool is_in_words(const AxisProblem& problem, const Axes& axes, const Axes& others, int64_t width) {
  return reinterpret_cast<uintptr_t>(problem.input) % (width * size_of(problem.dtype)) == 0 &&
         axes[0].stride == 1 && axes[0].size % width == 0 && others.strides_are_multiples(width) &&
         axes.without_fastest().strides_are_multiples(width);
}

// What the planner needs to know of a kernel.
struct Kernel {
  int batch;     // the steps that a thread takes at once
  int resident;  // blocks of kThreads on a multiprocessor
  int most_threads = kThreads, fewest_lanes = 1, enough_blocks = 16;
};

Partition share(const AxisProblem& problem, const Axes& steps, const Kernel& kernel,
                const DeviceLimits& limits, const PlanOverrides& forced) {
  Partition partition{problem.kept, steps};
  const int64_t count = problem.kept.count(), batches = ceil_div(steps.count(), kernel.batch);
  const int64_t processors = limits.multiprocessors, full = processors * kMostThreads;
  const bool is_along = count == 1 || problem.reduced[0].stride < problem.kept[0].stride;
  bool is_long = false;  // enough to pay for a second pass
  if (kernel.most_threads > kThreads || forced.value_or("along", is_along) != 0) {
    is_long = batches > (2 * count <= processors ? 4 : 16) * kThreads;
    // With threads to spare, fewer lanes idle less. Without, more fill the GPU.
    int lanes = ceil_power(batches, kWarpSize);
    while (lanes > 1 && count * lanes > full && 2 * batches < 3 * lanes) lanes /= 2;
    const int most = ceil_power(batches, is_long ? kThreads : kernel.most_threads);
    while (lanes < most && 2 * count * lanes <= full) lanes *= 2;
    lanes = std::max(ceil_power(forced.value_or("lanes", lanes), kernel.most_threads),
                     kernel.fewest_lanes);
    partition.near = std::min(lanes, kWarpSize);
    partition.far = lanes / partition.near;
    partition.slots_per_block = std::max((8 * count * lanes < full ? 64 : kThreads) / lanes, 1);
  } else {
    // Narrower blocks are more, and need fewer splits; but they read shorter stretches of memory.
    const bool is_large = count * problem.reduced.count() * size_of(problem.dtype) > 4 << 20;
    int width = ceil_power(count, kThreads);
    for (; width > (is_large ? kWarpSize : 8); width /= 2) {
      const int64_t each = count / (processors * width);  // blocks on a multiprocessor
      const int fewest_batches = is_large && each >= 2 ? 8 : 1;
      if (each >= kernel.enough_blocks || batches * width <= fewest_batches * kThreads) break;
    }
    int64_t slots = ceil_div(count, ceil_div(count, width));
    // A short run of slots stays whole, and alone if it has rows enough: the lanes' rows then
    // adjoin.
    if (const int64_t run = problem.kept[0].size; is_large && run <= width && run < count) {
      slots = run * std::max<int64_t>(kThreads / (run * batches), 1);
    }
    partition.slots_per_block = static_cast<int>(slots);
    partition.far = static_cast<int>(std::min(batches, kThreads / slots));
    is_long = batches > 3 * partition.far;
  }
  // Splits fill one wave of blocks. If those are many as they are, a thread keeps several batches.
  const int64_t blocks = ceil_div(count, partition.slots_per_block);
  const int64_t wave = processors * kernel.resident;
  const int64_t each = ceil_div(batches, partition.near * partition.far);
  const int64_t splits = std::min(wave / blocks, 2 * blocks > processors ? each / 4 : each);
  partition.splits = static_cast<int>(std::clamp<int64_t>(
      forced.value_or("splits", is_long ? splits : 1), 1, std::min(each, wave)));
  return partition;
}

Plan strided(const AxisProblem& problem, const DeviceLimits& limits, const PlanOverrides& forced) {
  const Axes& reduced = problem.reduced;
  const int slowest = std::max(reduced.rank() - 1, 0), bytes = size_of(problem.dtype);
  const int axis =
      reduced[0].size < std::min<int64_t>(kStripe, reduced[slowest].size) ? slowest : 0;
  const auto [size, stride] = reduced[axis];
  const int64_t spacing = ceil_div(size, kStripe);
  const bool has_powers = problem.reduction.fold == Fold::kPowers;
  const bool has_pairs =
      bytes == 2 && !has_powers && is_in_words(problem, problem.kept, reduced, 2) &&
      forced.value_or("pairs", problem.kept.count() * reduced.count() > 1 << 20) != 0;
  AxisProblem paired = problem;
  if (has_pairs) paired.kept = problem.kept.with(0, {problem.kept[0].size / 2, 2});
  const Kernel kernel{1, resident_strided(bytes, has_pairs || has_powers), kThreads, 1,
                      has_pairs ? 2 : 16};
  const Stripe stripe{spacing * stride * bytes,
                      size % spacing * (axis == 0 ? 1 : reduced.count() / size),
                      static_cast<int>(size / spacing), axis != 0};
  return {Strategy::kStrided,
          share(paired, reduced.with(axis, {spacing, stride}), kernel, limits, forced), 0, stripe,
          has_pairs};
}

std::ostream& operator<<(std::ostream& out, const Axes& axes) {
  out << '(';
  for (int i = axes.rank() - 1; i >= 0; --i) {
    out << axes[i].size << ':' << axes[i].stride << (i > 0 ? " " : "");
  }
  return out << ')';
}

}  // namespace

unsigned grid_size(int64_t blocks) {
  if (blocks > INT_MAX) throw std::length_error("seqfuse: the reduction has too many results");
  return static_cast<unsigned>(blocks);
}

Plan make_plan(const AxisProblem& problem, const DeviceLimits& limits,
               const PlanOverrides& forced) {
  if (problem.reduction.fold == Fold::kPowers) return strided(problem, limits, forced);
  const auto takes = [&](std::string_view name, bool is_best) {
    return forced.strategy.empty() ? is_best : forced.strategy == name;
  };
  const int64_t width = kWordBytes / size_of(problem.dtype), elements = problem.reduced.count();
  const int64_t run = problem.reduced[0].stride == 1 ? problem.reduced[0].size : 0;
  if (elements <= kMostThinRows &&
      takes("thin", run < 4 * width &&
                        (elements <= 4 || (elements <= 32 && problem.kept.count() >= 1 << 17)))) {
    return {Strategy::kThin};
  }
  const bool is_ragged = !is_in_words(problem, problem.reduced, problem.kept, width);
  if (run == 0 || (is_ragged && run < elements) ||
      !takes("rows", run >= (is_ragged ? 32 : 2) * width)) {
    return strided(problem, limits, forced);
  }
  const Axes steps = problem.reduced.with(0, {std::max<int64_t>(run / width, 1), width});
  const Kernel kernel{kBatch, 4, kMostThreads, is_ragged ? kFewestRaggedLanes : 1};
  return {Strategy::kRows, share(problem, steps, kernel, limits, forced), is_ragged ? run : 0};
}

Partition plan_differences(const AxisProblem& layout, const DeviceLimits& limits) {
  return share(layout, layout.reduced, {kBatch, 4}, limits, {});
}

Partition plan_merge(int64_t results, int64_t splits, const DeviceLimits& limits) {
  const int lanes = ceil_power(ceil_div(splits, kBatch), kMostThreads);
  const Axes slots{{results, 1}}, steps{{splits, results}};
  // The totals are in the cache, so a few slots do better with a block each than side by side.
  if (results <= 2 * limits.multiprocessors)
    return {slots, steps, kWarpSize, 1, ceil_div(lanes, kWarpSize)};
  return {slots, steps, 1, lanes > 8 ? 8 : kWarpSize, std::min(lanes, kWarpSize)};
}

std::string describe(const AxisProblem& problem, const Plan& plan) {
  constexpr const char* kNames[] = {"rows", "strided", "thin"};
  const Partition& partition = plan.partition;
  std::ostringstream out;
  out << name_of(problem.dtype) << " kept=" << problem.kept << " reduced=" << problem.reduced
      << " -> " << kNames[static_cast<int>(plan.strategy)];
  if (plan.strategy == Strategy::kThin) return out.str();
  out << " near=" << partition.near << " slots=" << partition.slots_per_block
      << " far=" << partition.far << " splits=" << partition.splits
      << (plan.has_pairs ? " pairs" : "");
  return out.str();
}

}  // namespace seqfuse::cuda::reduce
