// The planner with the kernels that were compiled, on devices that need not be there.
#include <gtest/gtest.h>

#include <utility>

#include "core/cells/cells.h"
#include "cuda/recurrent/persistent/plan.h"
#include "cuda/recurrent/pipeline/plan.h"
#include "cuda/recurrent/plan_costs.h"

namespace seqfuse::cuda::recurrent {
namespace {

constexpr int kKiB = 1024;

Device h100() {
  Device device;
  for (int size = 2; size <= kLargestCluster; ++size) {
    for (int stacked = 1; stacked <= kMostStacked; ++stacked) {
      for (const int group : {18, 18, 18, 18, 18, 16, 16, 9}) {
        device.resident_clusters.at(size).at(stacked) += size <= group ? group * stacked / size : 0;
      }
    }
  }
  return device;
}

Device l4() { return {{89, 58, 99 * kKiB, 100 * kKiB, /*has_wgmma=*/false}}; }

Problem problem_of(int64_t batch, int64_t hidden, Dtype dtype = Dtype::kFloat16) {
  constexpr int64_t kSteps = 200;
  return {LstmCell::kTraits,   Pass::kForward,  dtype, /*allows_tf32=*/true, kSteps, batch,
          kSteps * batch,
          /*features=*/hidden, hidden,
          /*projection=*/0,    /*directions=*/2};
}

Plan plan_of(const Problem& problem, const Device& device, const PlanOverrides& overrides = {}) {
  return choose_plan(problem, device, overrides, CostModel());
}

TEST(CudaRecurrentPlan, ASmallLayerTakesTheSmallestClusterKernel) {
  const Problem problem = problem_of(56, 112);
  const Plan plan = plan_of(problem, h100(), {"cluster", {{"units", 16}, {"members", 8}}});
  EXPECT_EQ(plan.kernel->max_hidden, 128);
  EXPECT_EQ(
      describe(problem, plan),
      "forward float16 T=200 N=56 H=112 directions=2: cluster units=16 blocks=7 groups=7 tiles=1 "
      "members=8 launches=1");
}

TEST(CudaRecurrentPlan, ANarrowLayerTakesABlockForEachPairOnAnyCard) {
  for (const Device& device : {h100(), l4()}) {
    const Plan plan = plan_of(problem_of(33, 48), device);
    EXPECT_EQ(plan.kernel->exchange, Exchange::kSolo);
    EXPECT_EQ(plan.kernel->units, 64);
    EXPECT_EQ(plan.groups, 17);
    EXPECT_EQ(plan.teams_of_launch, 34);
  }
}

TEST(CudaRecurrentPlan, ASmallBatchSpreadsOverThinTiles) {
  Problem problem = problem_of(6, 256);
  const Plan plan = plan_of(problem, h100());
  EXPECT_LE(plan.members, 2);
  EXPECT_EQ(plan.groups * plan.members, 6);
  problem.pass = Pass::kBackward;
  EXPECT_EQ(plan_of(problem, h100()).members, kTile);
}

TEST(CudaRecurrentPlan, PollingCoversTheBatchAndFitsTheCard) {
  for (const int64_t hidden : {16, 256, 272, 912}) {
    for (const int64_t batch : {1, 8, 9, 100, 513}) {
      const Plan plan = plan_of(problem_of(batch, hidden), l4(), {"polled", {}});
      ASSERT_NE(plan.kernel, nullptr);
      EXPECT_GE(plan.groups * plan.tiles * plan.members, batch);
      EXPECT_GE(plan.blocks * plan.kernel->units, hidden);
      EXPECT_LE(plan.shared_bytes, l4().limits.shared_bytes_per_block);
      EXPECT_LE(plan.teams_of_launch * plan.blocks,
                l4().limits.multiprocessors * plan.kernel->blocks_per_multiprocessor);
    }
  }
}

TEST(CudaRecurrentPlan, EveryKernelCanBeChosen) {
  for (const CellTraits& cell : kCells) {
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      for (const Dtype dtype : {Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32}) {
        for (const PersistentKernel& kernel : persistent_kernels(cell.kind, pass, dtype)) {
          Problem problem =
              problem_of(8, kernel.max_hidden / kernel.units * kernel.units / 16 * 16, dtype);
          problem.cell = cell;
          problem.pass = pass;
          problem.allows_tf32 = !kernel.is_exact;
          const PlanOverrides forced{name_of(kernel.exchange), {{"units", kernel.units}}};
          EXPECT_EQ(plan_of(problem, h100(), forced).kernel, &kernel)
              << describe(problem, {}) << " " << forced.strategy;
        }
      }
    }
  }
}

TEST(CudaRecurrentPlan, TeamsFitBesideReservedMultiprocessors) {
  Device device = h100();
  device.reserved = 32;
  for (int64_t hidden = 144; hidden <= 1536; hidden += 48) {
    const Plan plan = plan_of(problem_of(16, hidden), device);
    ASSERT_NE(plan.kernel, nullptr) << hidden;
    const int stacked = plan.kernel->blocks_per_multiprocessor;
    if (plan.kernel->exchange == Exchange::kCluster) {
      EXPECT_LE(plan.blocks, 12);
    } else {
      EXPECT_LE(plan.teams_of_launch * plan.blocks, 100 * stacked);
    }
  }
}

TEST(CudaRecurrentPlan, WhatCannotBeResidentTakesALaunchAStep) {
  EXPECT_NE(plan_of(problem_of(4, 2048), h100()).kernel, nullptr);
  EXPECT_EQ(plan_of(problem_of(4, 2064), h100()).kernel, nullptr);
  EXPECT_EQ(plan_of(problem_of(4, 1024), l4(), {"polled", {}}).kernel, nullptr);
  EXPECT_EQ(plan_of(problem_of(4, 64), l4(), {"cluster", {}}).kernel, nullptr);
  EXPECT_EQ(plan_of(problem_of(4, 64, Dtype::kFloat64), h100()).kernel, nullptr);
}

TEST(CudaRecurrentPlan, WithoutTf32OnlyExactKernelsRun) {
  Problem problem = problem_of(4, 64, Dtype::kFloat32);
  EXPECT_FALSE(plan_of(problem, h100()).kernel->is_exact);
  problem.allows_tf32 = false;
  EXPECT_TRUE(plan_of(problem, h100()).kernel->is_exact);
}

TEST(CudaRecurrentPlan, AT4HasNeitherBfloat16NorTf32) {
  const Device t4{{75, 40, 64 * kKiB, 64 * kKiB, /*has_wgmma=*/false}};
  EXPECT_EQ(plan_of(problem_of(32, 256), t4).strategy, Strategy::kPersistent);
  EXPECT_EQ(plan_of(problem_of(32, 256, Dtype::kBFloat16), t4).kernel, nullptr);
  const Plan plan = plan_of(problem_of(32, 64, Dtype::kFloat32), t4);
  EXPECT_TRUE(plan.kernel->is_exact && plan.declines_tf32);
}

TEST(CudaRecurrentPlan, ALargeBatchTakesTheThroughputKernelsOnHopper) {
  Problem problem = problem_of(2048, 192);
  const Plan plan = plan_of(problem, h100());
  EXPECT_EQ(plan.strategy, Strategy::kThroughput);
  EXPECT_TRUE(plan.fuses_input);
  EXPECT_GE(plan.groups * plan.tiles * plan.members, problem.batch);
  EXPECT_LE(plan.shared_bytes, h100().limits.shared_bytes_per_block);
  EXPECT_NE(plan_of(problem, l4()).strategy, Strategy::kThroughput);
  problem.features = 2048;  // whose weights do not fit
  EXPECT_FALSE(plan_of(problem, h100(), {"throughput", {}}).fuses_input);
  problem.dtype = Dtype::kFloat32;
  problem.allows_tf32 = false;
  EXPECT_EQ(plan_of(problem, h100(), {"throughput", {}}).strategy, Strategy::kStepwise);
}

TEST(CudaRecurrentPlan, APipelinePaysForLongStacksThatLeaveRoom) {
  const auto saved = [](int64_t steps, int64_t batch, Pass pass) {
    Problem layer = problem_of(batch, 320);
    layer.pass = pass;
    layer.directions = 1;
    layer.steps = steps;
    layer.frames = steps * batch;
    return plan_pipeline(layer, /*layers=*/3, h100(), {}, CostModel()).saved_microseconds;
  };
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    EXPECT_GT(saved(400, 8, pass), 100);
    EXPECT_LT(saved(20, 8, pass), 0);
    EXPECT_LT(saved(400, 2048, pass), 0);
  }
}

TEST(CudaRecurrentPlan, ATeamsUnitsFitItsMailboxes) {
  const PlanOverrides wide_blocks{"polled", {{"units", 24}}};
  EXPECT_NE(plan_of(problem_of(64, 1264), h100(), wide_blocks).kernel, nullptr);
  EXPECT_EQ(plan_of(problem_of(64, 1280), h100(), wide_blocks).kernel, nullptr);
}

TEST(CudaRecurrentPlan, OnlySmallStepsAreFused) {
  Problem small = problem_of(4, 64, Dtype::kFloat64);
  EXPECT_EQ(plan_of(small, h100()).strategy, Strategy::kFused);
  EXPECT_EQ(plan_of(problem_of(256, 1024, Dtype::kFloat64), h100()).strategy, Strategy::kStepwise);
  small.steps = 1;
  small.direct_weights = small.dtype;
  EXPECT_EQ(plan_of(small, h100()).strategy, Strategy::kSingle);
  Problem large = small;
  large.batch = large.frames = large.padded_hidden = 512;
  EXPECT_EQ(plan_of(large, h100()).strategy, Strategy::kDirect);
  small.projection = 16;
  EXPECT_EQ(plan_of(small, h100()).strategy, Strategy::kStepwise);
}

TEST(CudaRecurrentPlan, OnlyLargeTf32ProductsAreScaled) {
  const auto is_scaled = [](int64_t hidden, bool allows_tf32) {
    Problem problem = problem_of(128, hidden, Dtype::kFloat32);
    problem.pass = Pass::kBackward;
    problem.allows_tf32 = allows_tf32;
    const Plan plan = plan_of(problem, h100());
    return std::pair(plan.scales_steps, plan.scales_gradients);
  };
  EXPECT_EQ(is_scaled(2400, true), std::pair(true, true));
  EXPECT_EQ(is_scaled(2400, false), std::pair(false, false));
  EXPECT_EQ(is_scaled(64, true), std::pair(false, false));
  EXPECT_EQ(is_scaled(kLongestScaledRow / 8 + 16, true), std::pair(false, false));
}

TEST(CudaRecurrentPlan, TablesStayInProportionAndWithin32Bits) {
  Problem skewed = problem_of(16000, 16);
  skewed.steps = 4000;
  skewed.frames = 20000;
  EXPECT_EQ(plan_of(skewed, h100()).kernel, nullptr);
  EXPECT_EQ(plan_of(problem_of(65536, 256), h100(), {"cluster", {}}).kernel, nullptr);
}

}  // namespace
}  // namespace seqfuse::cuda::recurrent
