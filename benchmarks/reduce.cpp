// reduce.py's comparisons from C++: clipping a list of gradients, and the L2 loss of as many
// elements in one tensor, forward plus backward.
#include <seqfuse/reduce.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/utils/clip_grad.h>

#include "harness.h"

namespace {

using namespace seqfuse::benchmarks;

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t tensors = sizes[0], elements = sizes[1];
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const at::Tensor x =
        at::randn({tensors * elements}, at::device(device).dtype(type)).requires_grad_();
    const double ours =
        median_milliseconds([&] { torch::autograd::grad({seqfuse::l2_loss(x)}, {x}); });
    const double stock =
        median_milliseconds([&] { torch::autograd::grad({x.square().sum() / 2}, {x}); });
    report(name + " L2 loss " + c10::toString(type), ours, stock);
  }
  for (const at::ScalarType type : {at::kBFloat16, at::kFloat}) {
    std::vector<at::Tensor> parameters(tensors);
    for (at::Tensor& parameter : parameters) {
      parameter = at::randn({elements}, at::device(device).dtype(type));
      parameter.mutable_grad() = parameter.clone();
    }
    // A negative limit flips the gradients on every call, so no call can skip the scaling.
    const double ours = median_milliseconds([&] { seqfuse::clip_grad_norm_(parameters, -1); });
    const double stock =
        median_milliseconds([&] { torch::nn::utils::clip_grad_norm_(parameters, -1); });
    report(name + " clipping " + c10::toString(type), ours, stock);
  }
}

}  // namespace

int main(int argc, char** argv) { return compare_shapes(argc, argv, "TENSORS,ELEMENTS", compare); }
