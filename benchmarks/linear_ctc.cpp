// linear_ctc.py's comparison from C++: seqfuse::linear_ctc_loss against at::linear, log_softmax and
// at::ctc_loss, forward plus backward. In bfloat16 on a GPU, and float32 on the CPU.
#include <ATen/ATen.h>
#include <seqfuse/ctc.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness.h"

namespace {

using namespace seqfuse::benchmarks;

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t steps = sizes[0], batch = sizes[1], features = sizes[2], classes = sizes[3],
                labels = sizes[4];
  const auto leaf = [](at::IntArrayRef shape, double scale) {
    return (at::randn(shape) * scale)
        .to(device, device.is_cuda() ? at::kBFloat16 : at::kFloat)
        .requires_grad_();
  };
  const at::Tensor input = leaf({steps, batch, features}, 1),
                   weight = leaf({classes, features}, 1 / std::sqrt(features)),
                   bias = leaf({classes}, 0);
  const at::Tensor targets = at::randint(1, classes, {batch, labels}, at::kLong).to(device);
  const at::Tensor frames = at::full({batch}, steps, at::kLong);
  const at::Tensor counts = at::full({batch}, labels, at::kLong);
  const auto time = [&](const auto& loss) {
    return median_milliseconds([&] { torch::autograd::grad({loss()}, {input, weight, bias}); });
  };
  const double ours =
      time([&] { return seqfuse::linear_ctc_loss(input, weight, bias, targets, frames, counts); });
  const double stock = time([&] {
    return at::ctc_loss(at::linear(input, weight, bias).log_softmax(2, at::kFloat), targets, frames,
                        counts);
  });
  report(name, ours, stock);
}

}  // namespace

int main(int argc, char** argv) { return compare_shapes(argc, argv, "T,N,D,C,labels", compare); }
