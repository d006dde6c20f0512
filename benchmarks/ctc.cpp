// ctc.py's comparison from C++: seqfuse::ctc_loss against log_softmax + at::ctc_loss,
// forward plus backward in float32.
#include <ATen/ATen.h>
#include <seqfuse/ctc.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness.h"

namespace {

using namespace seqfuse::benchmarks;

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t steps = sizes[0], batch = sizes[1], classes = sizes[2], labels = sizes[3];
  const at::Tensor logits = at::randn({steps, batch, classes}, device).requires_grad_();
  const at::Tensor targets = at::randint(1, classes, {batch, labels}, at::kLong).to(device);
  const at::Tensor frames = at::full({batch}, steps, at::kLong);
  const at::Tensor counts = at::full({batch}, labels, at::kLong);
  const double ours = median_milliseconds([&] {
    torch::autograd::grad({seqfuse::ctc_loss(logits, targets, frames, counts)}, {logits});
  });
  const double stock = median_milliseconds([&] {
    torch::autograd::grad({at::ctc_loss(logits.log_softmax(2), targets, frames, counts)}, {logits});
  });
  report(name, ours, stock);
}

}  // namespace

int main(int argc, char** argv) { return compare_shapes(argc, argv, "T,N,C,labels", compare); }
