// Convolutions in which each output channel reads one input channel: torch::conv1d and
// torch::conv2d with `groups` equal to the input's channels. The output has the input's layout.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>
#include <torch/expanding_array.h>

#include <optional>

namespace seqfuse {

template <size_t D>
struct DepthwiseConvOptions {
  TORCH_ARG(torch::ExpandingArray<D>, stride) = 1;
  // In 1-d {left, right}; in 2-d {rows, columns}, on both sides.
  TORCH_ARG(torch::ExpandingArray<2>, padding) = 0;
  // In place of `padding`, whatever keeps the size. Needs stride 1.
  TORCH_ARG(bool, same_padding) = false;
  TORCH_ARG(torch::ExpandingArray<D>, dilation) = 1;
};

using DepthwiseConv1dOptions = DepthwiseConvOptions<1>;
using DepthwiseConv2dOptions = DepthwiseConvOptions<2>;

// `input` is (N, C, T) or (C, T), `weight` (C * multiplier, 1, K) and `bias` (C * multiplier).
at::Tensor depthwise_conv1d(const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias = {},
                            const DepthwiseConv1dOptions& options = {});

// `input` is (N, C, H, W) or (C, H, W), and `weight` (C * multiplier, 1, KH, KW).
at::Tensor depthwise_conv2d(const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias = {},
                            const DepthwiseConv2dOptions& options = {});

}  // namespace seqfuse
