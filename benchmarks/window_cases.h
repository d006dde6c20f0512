// What the C++ timing programs of convolution and pooling share.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness.h"

namespace seqfuse::benchmarks {

// A height of 1 means 1-d. The padding is (kernel - 1) / 2.
constexpr const char* kWindowFields = "N,C,H,W,kernel,stride";

// float32 on the CPU, and bfloat16 on a GPU.
inline at::Tensor random_tensor(at::IntArrayRef sizes) {
  return at::randn(sizes, at::device(device).dtype(device.is_cuda() ? at::kBFloat16 : at::kFloat));
}

// Times `ours(input)` and `stock(input)` in each layout, with the gradients of the input and of
// `parameters`.
template <class Ours, class Stock>
void compare_layouts(const std::string& name, const Sizes& sizes,
                     const std::vector<at::Tensor>& parameters, const Ours& ours,
                     const Stock& stock) {
  at::globalContext().setBenchmarkCuDNN(true);
  const at::Tensor values = random_tensor(at::IntArrayRef(sizes).slice(0, 4)).squeeze(2);
  for (const bool channels_last : {false, true}) {
    const at::Tensor input =
        channels_last ? values.movedim(1, -1).contiguous().movedim(-1, 1) : values.clone();
    std::vector<at::Tensor> leaves = parameters;
    leaves.push_back(input.requires_grad_());
    const auto time = [&](const auto& function) {
      const at::Tensor upstream = at::randn_like(function(input));
      return median_milliseconds(
          [&] { torch::autograd::grad({function(input)}, leaves, {upstream}); });
    };
    report(name + (channels_last ? " NHWC" : " NCHW"), time(ours), time(stock));
  }
}

}  // namespace seqfuse::benchmarks
