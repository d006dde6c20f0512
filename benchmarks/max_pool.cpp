// max_pool.py's comparison from C++: seqfuse::max_pool1d and 2d against at::max_pool1d and
// at::max_pool2d, forward plus backward.
#include <seqfuse/max_pool.h>

#include "window_cases.h"

namespace {

using namespace seqfuse::benchmarks;

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t kernel = sizes[4], stride = sizes[5], padding = (kernel - 1) / 2;
  const bool is_line = sizes[2] == 1;
  const auto line = seqfuse::MaxPool1dOptions(kernel).stride(stride).padding(padding);
  const auto square = seqfuse::MaxPool2dOptions(kernel).stride(stride).padding(padding);
  const auto ours = [&](const at::Tensor& input) {
    return is_line ? seqfuse::max_pool1d(input, line) : seqfuse::max_pool2d(input, square);
  };
  const auto stock = [&](const at::Tensor& input) {
    return (is_line ? at::max_pool1d : at::max_pool2d)(input, kernel, stride, padding, 1, false);
  };
  compare_layouts(name, sizes, {}, ours, stock);
}

}  // namespace

int main(int argc, char** argv) { return compare_shapes(argc, argv, kWindowFields, compare); }
