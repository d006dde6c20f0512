#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "core/integer.h"
#include "cuda/reduce/plan.h"

namespace seqfuse::cuda::reduce {
namespace {

// The middle axis of a dense (A, R, C).
Plan plan_of(int64_t a, int64_t r, int64_t c, Dtype dtype = Dtype::kFloat16,
             const DeviceLimits& limits = {}) {
  return make_plan({{}, nullptr, dtype, {{c, 1}, {a, r * c}}, {{r, c}}, {{a * c, 1}}, {}}, limits,
                   {});
}

bool can_launch(const Partition& partition, int most_threads) {
  const int threads = partition.near * partition.slots_per_block * partition.far;
  const bool shuffles_in_whole_warps =
      partition.near == 1 ||
      (threads % kWarpSize == 0 && std::has_single_bit(unsigned(partition.near)));
  return threads > 0 && threads <= most_threads && shuffles_in_whole_warps;
}

TEST(ReducePlan, ChoosesByLayout) {
  EXPECT_EQ(plan_of(1 << 12, 64, 1).strategy, Strategy::kRows);
  EXPECT_EQ(plan_of(1 << 18, 1001, 1).strategy, Strategy::kRows);
  EXPECT_EQ(plan_of(1 << 18, 101, 1).strategy, Strategy::kStrided);
  EXPECT_EQ(plan_of(1, 1 << 18, 1001).strategy, Strategy::kStrided);
  EXPECT_EQ(plan_of(1 << 24, 3, 1).strategy, Strategy::kThin);
}

TEST(ReducePlan, LongColumnsFillEveryMultiprocessor) {
  for (const int multiprocessors : {40, 108, 132}) {
    for (const int64_t columns : {3, 301, 1024, 5000}) {
      const Partition partition = plan_of(1, 100'000'000 / columns, columns, Dtype::kFloat16,
                                          {.multiprocessors = multiprocessors})
                                      .partition;
      const int64_t blocks = ceil_div(columns, partition.slots_per_block);
      EXPECT_GT(blocks * partition.splits, 3 * multiprocessors / 2) << columns;
    }
  }
}

TEST(ReducePlan, EveryPlanCanBeLaunchedAndKeepsItsTotalsFew) {
  std::mt19937 generator(0);
  const auto size = [&] {
    return static_cast<int64_t>(1 + generator() % (1U << generator() % 13));
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const int64_t a = size(), r = size() * size(), c = size();
    const auto dtype = static_cast<Dtype>(generator() % 4);
    const Plan plan = plan_of(a, r, c, dtype);
    const int splits = plan.partition.splits;
    ASSERT_TRUE(
        can_launch(plan.partition, plan.strategy == Strategy::kRows ? kMostThreads : kThreads));
    ASSERT_TRUE(can_launch(plan_merge(a * c, splits, {}), kMostThreads));
    ASSERT_TRUE(plan.ragged_run == 0 || plan.partition.near >= kFewestRaggedLanes);
    ASSERT_TRUE(splits == 1 || 16 * splits <= r) << a << " " << r << " " << c;
  }
}

TEST(Indexer, DividesExactlyUpTo63Bits) {
  std::mt19937_64 generator(0);
  for (int trial = 0; trial < 10000; ++trial) {
    const auto size = static_cast<int64_t>(2 + (generator() >> (2 + generator() % 62)));
    const auto index = static_cast<int64_t>(generator() >> 1);
    const Location where = Indexer(Axes{{size, 0}, {2, 1}}).locate(index);
    ASSERT_EQ(where.offset, index / size);
    ASSERT_EQ(where.position, index % size);
  }
}

}  // namespace
}  // namespace seqfuse::cuda::reduce
