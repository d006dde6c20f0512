// Max pooling, equal to torch::max_pool1d and torch::max_pool2d, ties and NaN included. The input
// is (N, C, ...) or (C, ...), and the output has its layout.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>
#include <torch/expanding_array.h>

namespace seqfuse {

template <size_t D>
struct MaxPoolOptions {
  explicit MaxPoolOptions(torch::ExpandingArray<D> size) : kernel_size_(size), stride_(size) {}

  TORCH_ARG(torch::ExpandingArray<D>, kernel_size);
  TORCH_ARG(torch::ExpandingArray<D>, stride);
  TORCH_ARG(torch::ExpandingArray<D>, padding) = 0;
  TORCH_ARG(torch::ExpandingArray<D>, dilation) = 1;
  TORCH_ARG(bool, ceil_mode) = false;
};

using MaxPool1dOptions = MaxPoolOptions<1>;
using MaxPool2dOptions = MaxPoolOptions<2>;

struct MaxPoolResult {
  at::Tensor output;
  at::Tensor indices;  // int64, of each maximum within its channel
};

at::Tensor max_pool1d(const at::Tensor& input, const MaxPool1dOptions& options);
at::Tensor max_pool2d(const at::Tensor& input, const MaxPool2dOptions& options);

MaxPoolResult max_pool1d_with_indices(const at::Tensor& input, const MaxPool1dOptions& options);
MaxPoolResult max_pool2d_with_indices(const at::Tensor& input, const MaxPool2dOptions& options);

}  // namespace seqfuse
