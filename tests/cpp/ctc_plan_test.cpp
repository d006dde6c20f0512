#include <gtest/gtest.h>

#include <random>

#include "cuda/ctc/plan.h"

namespace seqfuse::cuda::ctc {
namespace {

constexpr DeviceLimits kTuring{75, 40, 64 * 1024, 64 * 1024};

TEST(CtcPlan, TheTableTakesTheFewerOfClassesAndLabels) {
  EXPECT_EQ(plan_sweep({32, 800, 32, 250, Dtype::kFloat32}, 2, 8, {}, {}).columns, 32);
  EXPECT_EQ(plan_sweep({64, 150, 5000, 20, Dtype::kFloat32}, 2, 8, {}, {}).columns, 21);
}

TEST(CtcPlan, CoversAnyShapeWithinTheDeviceLimits) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto size = [&](int bits) { return 1 + int(random() % (1U << (random() % bits))); };
  for (int trial = 0; trial < 2000; ++trial) {
    const Shape shape{size(12), size(18), size(20), size(17) - 1, Dtype(random() % 4)};
    const DeviceLimits limits = trial % 2 == 0 ? DeviceLimits{} : kTuring;
    SCOPED_TRACE(describe(shape));

    const SweepPlan sweep =
        plan_sweep(shape, 2, shape.dtype == Dtype::kFloat64 ? 16 : 8, limits, {});
    EXPECT_GT(sweep.strips * sweep.warps * 32, shape.width);
    EXPECT_LE((sweep.strips - 1) * sweep.warps * 32, shape.width);
    EXPECT_LT(sweep.shared_bytes(), size_t(limits.shared_bytes_per_block));

    const GradientPlan gradient = plan_gradient(shape, limits, {});
    EXPECT_GE(int64_t{gradient.range} * gradient.ranges, shape.classes);
    EXPECT_GE(gradient.slots, std::min(gradient.range, shape.width + 1));
    EXPECT_LT(gradient.shared_bytes, size_t(limits.shared_bytes_per_block));
  }
}

TEST(CtcPlan, AVeryWideBeamMovesToGlobalMemory) {
  const Shape shape{4, 100, 1000, 0, Dtype::kFloat32};
  EXPECT_TRUE(plan_beam(shape, 128, {}, {}).state_is_shared);
  EXPECT_FALSE(plan_beam(shape, 1000, {}, {}).state_is_shared);
}

}  // namespace
}  // namespace seqfuse::cuda::ctc
