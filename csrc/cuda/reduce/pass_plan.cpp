#include "cuda/reduce/pass_plan.h"

#include <algorithm>
#include <bit>
#include <climits>

#include "core/integer.h"

namespace seqfuse::cuda::reduce {
namespace {

constexpr int kClusterBlocks = 8;
constexpr int kMostSplits = 65535;

// From here on memory is the limit, and below it the latency of a few loads in a row.
constexpr int64_t kLargeBytes = int64_t{8} << 20;

}  // namespace

int ceil_power(int64_t value, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(value, 1, most))));
}

unsigned grid_size(int64_t blocks) {
  if (blocks > INT_MAX) throw std::length_error("seqfuse: the reduction has too many results");
  return static_cast<unsigned>(blocks);
}

int64_t Pass::blocks() const { return ceil_div(slots.count(), slots_per_block); }

Pass PassPlanner::along_steps(const Axes& slots, const Axes& steps) const {
  Pass pass{.slots = slots, .steps = steps, .lanes_are_adjacent = true};
  const int64_t count = slots.count(), batches = ceil_div(steps.count(), kernel_.batch);
  const int64_t full = int64_t{limits_.multiprocessors} * kMostThreads;
  // A second pass costs about 1 µs, as much as 48 KB more for one block.
  const bool are_few = 2 * count <= limits_.multiprocessors;
  const bool is_long = kernel_.may_split && batches > (are_few ? 2 : 16) * kThreads;

  pass.lanes = ceil_power(batches, kWarpSize);
  // With threads to spare, fewer lanes idle less: a quarter of them at most.
  while (pass.lanes > 1 && count * pass.lanes > full &&
         4 * batches < int64_t{std::max(4 * kernel_.fewest_batches, 3)} * pass.lanes) {
    pass.lanes /= 2;
  }
  while (pass.lanes < (is_long ? kThreads : kernel_.most_threads) && pass.lanes < batches) {
    // More lanes fill the GPU, or, while each still has much to do, shorten its last wave.
    const bool has_much = 4 * pass.lanes <= batches && pass.lanes < kThreads;
    if (count * pass.lanes > (has_much ? 8 * full : full / 2)) break;
    pass.lanes *= 2;
  }
  pass.lanes = std::max(ceil_power(overrides_.value_or("lanes", pass.lanes), kernel_.most_threads),
                        kernel_.fewest_lanes);

  const bool suits_cluster = is_long && count * kClusterBlocks <= 2 * limits_.multiprocessors &&
                             batches <= kClusterBlocks * kThreads;
  if (kernel_.may_cluster && limits_.architecture >= 90 &&
      overrides_.value_or("cluster", suits_cluster) != 0) {
    pass.is_cluster = true;
    pass.lanes = 2 * batches > kClusterBlocks * kThreads ? kThreads : kThreads / 2;
    pass.splits = kClusterBlocks;
    return pass;
  }
  const int threads = count * pass.lanes < full / 4 ? 2 * kWarpSize : kThreads;
  pass.slots_per_block = std::max(threads / pass.lanes, 1);
  pass.splits = splits(pass, is_long, /*fewest_batches=*/1);
  return pass;
}

Pass PassPlanner::across_slots(const Axes& slots, const Axes& steps) const {
  Pass pass{.slots = slots, .steps = steps};
  const int64_t count = slots.count(), batches = ceil_div(steps.count(), kernel_.batch);
  const int64_t bytes = count * steps.count() * kernel_.step_bytes;
  const bool is_large = kernel_.may_split && bytes > kLargeBytes;
  // Narrower blocks are more, and need fewer splits; but they read shorter stretches of memory.
  int narrowest = (is_large ? 256 : 32) / kernel_.slot_bytes;
  if (is_large && bytes <= kStreamedBytes) narrowest = kWarpSize;
  const int64_t wanted = int64_t{limits_.multiprocessors} * (is_large ? 8 * kernel_.resident : 2);
  int width = ceil_power(count, kThreads);
  for (; width > narrowest && ceil_div(count, width) < wanted; width /= 2) {
    // Once there are blocks for every multiprocessor, a thread should keep several batches.
    const int fewest_batches = is_large && ceil_div(count, width) >= wanted / 16 ? 8 : 1;
    if (batches <= kThreads / width * fewest_batches) break;
  }
  width = ceil_power(overrides_.value_or("slots", width), kThreads);
  pass.slots_per_block = static_cast<int>(ceil_div(count, ceil_div(count, width)));
  // A short run of slots stays whole, and alone if it has rows enough: the lanes' rows then adjoin.
  if (const int64_t run = slots[0].size; is_large && run <= width && slots.rank() > 1) {
    const int64_t lanes = ceil_div(batches, 4);
    pass.slots_per_block = static_cast<int>(run * std::max<int64_t>(kThreads / (run * lanes), 1));
  }
  pass.lanes = static_cast<int>(std::clamp<int64_t>(overrides_.value_or("lanes", batches), 1,
                                                    kernel_.most_threads / pass.slots_per_block));
  const bool are_few = 2 * pass.blocks() < int64_t{limits_.multiprocessors} * kernel_.resident;
  pass.splits =
      splits(pass, kernel_.may_split && are_few && batches > 3 * pass.lanes, is_large ? 4 : 1);
  return pass;
}

Pass PassPlanner::nearest(const Axes& slots, const Axes& steps) const {
  const auto distance = [](Axis axis) { return axis.size < 2 ? INT64_MAX : axis.stride; };
  const bool is_along = slots.count() == 1 || distance(steps[0]) < distance(slots[0]);
  return overrides_.value_or("adjacent", is_along) != 0 ? along_steps(slots, steps)
                                                        : across_slots(slots, steps);
}

// A multiprocessor can draw only a tenth more than its share, so the busiest one sets the pace.
double PassPlanner::pace(const Pass& pass, int64_t splits) const {
  const int64_t blocks = pass.blocks() * splits,
                busiest = ceil_div(blocks, limits_.multiprocessors);
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  const double balance = ratio(blocks, busiest * limits_.multiprocessors);
  constexpr double kByBlocks[] = {0.7, 0.93, 1, 0.99, 0.5};  // of that one; a fifth has to wait
  // A second pass costs 1 µs, and the writing and reading of the totals.
  const double merged = splits > 1 ? 0.96 / (1 + ratio(8 * splits, pass.steps.count())) : 1;
  return std::min(1.1 * balance, 1.0) * kByBlocks[std::min<int64_t>(busiest, 5) - 1] * merged;
}

int PassPlanner::even_splits(const Pass& pass) const {
  int64_t best = 1;
  for (int64_t each = 1; each <= kernel_.resident; ++each) {
    const int64_t splits = std::max<int64_t>(each * limits_.multiprocessors / pass.blocks(), 1);
    if (pace(pass, splits) > pace(pass, best)) best = splits;
  }
  return allowed_splits(pass, best);
}

int PassPlanner::allowed_splits(const Pass& pass, int64_t wanted) const {
  return static_cast<int>(
      std::clamp<int64_t>(overrides_.value_or("splits", wanted), 1,
                          std::min<int64_t>(batches_of_lane(pass), kMostSplits)));
}

int64_t PassPlanner::batches_of_lane(const Pass& pass) const {
  return ceil_div(pass.steps.count(), int64_t{kernel_.batch} * pass.lanes);
}

// The fewest that fill whole waves of blocks to four fifths, and leave each thread some batches.
int PassPlanner::splits(const Pass& pass, bool is_long, int fewest_batches) const {
  const int64_t wave = int64_t{limits_.multiprocessors} * kernel_.resident, blocks = pass.blocks();
  int64_t splits = 1;
  for (int waves = 1; is_long && blocks < 4 * wave && waves <= 8; ++waves) {
    splits = std::max<int64_t>(waves * wave / blocks, 1);
    if (5 * splits * blocks >= 4 * round_up(splits * blocks, wave)) break;
  }
  // Blocks that nearly fill the GPU as they are gain little, and so are split only if very long.
  const int64_t most = batches_of_lane(pass) / (5 * blocks >= 3 * wave ? 8 : fewest_batches);
  return allowed_splits(pass, std::min(splits, most));
}

Pass plan_merge(const Axes& slots, const Axes& steps, const DeviceLimits& limits) {
  const PlanOverrides none;
  const PassPlanner planner(limits, none,
                            {.batch = kBatch,
                             .step_bytes = 8,
                             .slot_bytes = 8,
                             .resident = 4,
                             .most_threads = kMostThreads,
                             .may_split = false});
  // The totals are in the cache, so a few slots do better with a block each than side by side.
  return slots.count() <= 2 * limits.multiprocessors ? planner.along_steps(slots, steps)
                                                     : planner.nearest(slots, steps);
}

}  // namespace seqfuse::cuda::reduce
