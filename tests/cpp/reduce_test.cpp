#include <ATen/ops/full.h>
#include <gtest/gtest.h>
#include <seqfuse/reduce.h>

#include <cmath>

namespace {

TEST(Reduce, HalfInputGivesFloat32AlongAnyAxis) {
  const at::Tensor x = at::full({2, 8}, 300, at::kHalf);
  EXPECT_EQ(seqfuse::l2_loss(x).item<float>(), 720000);
  EXPECT_EQ(seqfuse::mean(x).item<float>(), 300);
  EXPECT_EQ(seqfuse::vector_norm(x, INFINITY).scalar_type(), at::kFloat);
  const auto rows = seqfuse::ReduceOptions().dim({-1}).keepdim(true).dtype(at::kDouble);
  EXPECT_TRUE(seqfuse::sum(x, rows).equal(at::full({2, 1}, 2400, at::kDouble)));
  EXPECT_EQ(seqfuse::mse_loss(x, x.neg(), at::Reduction::Sum).item<float>(), 5760000);
  EXPECT_THROW(seqfuse::sum(x, seqfuse::ReduceOptions().dim({2})), c10::IndexError);
}

TEST(Reduce, PenalisesAndClipsAList) {
  const std::vector<at::Tensor> parameters{at::full({9}, 1, at::kBFloat16).requires_grad_(),
                                           at::full({4, 4}, -1, at::kFloat).requires_grad_()};
  EXPECT_EQ(seqfuse::clip_grad_norm_(parameters, 1).item<float>(), 0);
  EXPECT_EQ(seqfuse::vector_norm(parameters, 1).item<float>(), 25);
  seqfuse::l2_loss(parameters).backward();
  EXPECT_EQ(seqfuse::clip_grad_norm_(parameters, 2.5).item<float>(), 5);
  EXPECT_TRUE(parameters[1].grad().allclose(at::full({4, 4}, -0.5, at::kFloat)));
}

}  // namespace
