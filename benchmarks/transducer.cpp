// seqfuse::joint_rnnt_loss from C++, forward plus backward. LibTorch has no transducer loss, so the
// other side is its joiner with seqfuse::rnnt_loss. In float16 on a GPU, and float32 on the CPU.
#include <ATen/ATen.h>
#include <seqfuse/transducer.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness.h"

namespace {

using namespace seqfuse::benchmarks;

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t batch = sizes[0], steps = sizes[1], labels = sizes[2], features = sizes[3],
                classes = sizes[4];
  const auto leaf = [](at::IntArrayRef shape, double scale) {
    return (at::randn(shape) * scale)
        .to(device, device.is_cuda() ? at::kHalf : at::kFloat)
        .requires_grad_();
  };
  const at::Tensor encoded = leaf({batch, steps, features}, 1),
                   predicted = leaf({batch, labels + 1, features}, 1),
                   weight = leaf({classes, features}, 1 / std::sqrt(features)),
                   bias = leaf({classes}, 0);
  const at::Tensor targets = at::randint(classes - 1, {batch, labels}, at::kLong).to(device);
  const at::Tensor frames = at::full({batch}, steps, at::kLong);
  const at::Tensor counts = at::full({batch}, labels, at::kLong);
  const auto time = [&](const auto& loss) {
    return median_milliseconds([&] {
      torch::autograd::grad({loss()}, {encoded, predicted, weight, bias});
    });
  };
  const double ours = time([&] {
    return seqfuse::joint_rnnt_loss(encoded, predicted, weight, bias, targets, frames, counts);
  });
  const double stock = time([&] {
    const at::Tensor joined = (encoded.unsqueeze(2) + predicted.unsqueeze(1)).tanh();
    return seqfuse::rnnt_loss(at::linear(joined, weight, bias), targets, frames, counts);
  });
  report(name, ours, stock);
}

}  // namespace

int main(int argc, char** argv) { return compare_shapes(argc, argv, "N,T,U,D,V", compare); }
