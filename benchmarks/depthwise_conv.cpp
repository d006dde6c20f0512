// depthwise_conv.py's comparison from C++: seqfuse::depthwise_conv1d and 2d against at::conv1d and
// at::conv2d, forward plus both gradients.
#include <seqfuse/depthwise_conv.h>

#include "window_cases.h"

namespace {

using namespace seqfuse;
using namespace seqfuse::benchmarks;

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t channels = sizes[1], kernel = sizes[4], stride = sizes[5];
  const int64_t padding = (kernel - 1) / 2;
  const bool is_line = sizes[2] == 1;
  const at::Tensor weight =
      random_tensor(is_line ? Sizes{channels, 1, kernel} : Sizes{channels, 1, kernel, kernel})
          .requires_grad_();
  const auto ours = [&](const at::Tensor& input) {
    return is_line ? depthwise_conv1d(input, weight, {},
                                      DepthwiseConv1dOptions().stride(stride).padding(padding))
                   : depthwise_conv2d(input, weight, {},
                                      DepthwiseConv2dOptions().stride(stride).padding(padding));
  };
  const auto stock = [&](const at::Tensor& input) {
    return is_line ? at::conv1d(input, weight, {}, stride, padding, 1, channels)
                   : at::conv2d(input, weight, {}, stride, padding, 1, channels);
  };
  compare_layouts(name, sizes, {weight}, ours, stock);
}

}  // namespace

int main(int argc, char** argv) { return compare_shapes(argc, argv, kWindowFields, compare); }
