#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/max_pool1d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <seqfuse/depthwise_conv.h>
#include <seqfuse/max_pool.h>

namespace seqfuse {
namespace {

at::Tensor leaf(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble).requires_grad_(); }

// The outputs agree, and so do the gradients that they give `tensor`.
void expect_same(const at::Tensor& got, const at::Tensor& want, const at::Tensor& tensor) {
  ASSERT_EQ(got.sizes(), want.sizes());
  EXPECT_TRUE(got.allclose(want));
  got.square().sum().backward();
  const at::Tensor gradient = tensor.grad().clone();
  tensor.mutable_grad().reset();
  want.square().sum().backward();
  EXPECT_TRUE(gradient.allclose(tensor.grad()));
  tensor.mutable_grad().reset();
}

TEST(DepthwiseConv, CausalInOneDimension) {
  const at::Tensor input = leaf({2, 3, 20}), weight = leaf({6, 1, 4}), bias = leaf({6});
  expect_same(
      depthwise_conv1d(input, weight, bias, DepthwiseConv1dOptions().padding({3, 0}).stride(2)),
      at::conv1d(at::constant_pad_nd(input, {3, 0}), weight, bias, 2, at::IntArrayRef{0}, 1, 3),
      weight);
}

TEST(DepthwiseConv, SameSizeInTwoDimensions) {
  const at::Tensor input = leaf({2, 3, 9, 8}), weight = leaf({3, 1, 3, 5});
  expect_same(depthwise_conv2d(input, weight, {},
                               DepthwiseConv2dOptions().same_padding(true).dilation({2, 1})),
              at::conv2d(input, weight, {}, 1, "same", {2, 1}, 3), input);
  EXPECT_THROW(depthwise_conv1d(input, weight), c10::Error);
}

TEST(MaxPool, EqualsStock) {
  const at::Tensor image = leaf({2, 3, 9, 8}), line = leaf({3, 11});
  const auto options = MaxPool2dOptions({3, 2}).stride(2).padding(1).ceil_mode(true);
  const auto [output, indices] = at::max_pool2d_with_indices(image, {3, 2}, 2, 1, 1, true);
  expect_same(max_pool2d(image, options), output, image);
  EXPECT_TRUE(max_pool2d_with_indices(image, options).indices.equal(indices));

  const auto [line_output, line_indices] = at::max_pool1d_with_indices(line, 3);
  expect_same(max_pool1d(line, MaxPool1dOptions(3)), line_output, line);
  EXPECT_TRUE(max_pool1d_with_indices(line, MaxPool1dOptions(3)).indices.equal(line_indices));
}

}  // namespace
}  // namespace seqfuse
