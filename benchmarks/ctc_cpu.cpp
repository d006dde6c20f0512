// ctc.py's comparison from C++: seqfuse::ctc_loss against log_softmax + at::ctc_loss on the CPU,
// forward plus backward in float32.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <seqfuse/ctc.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace {

// Of three calls, after one to warm up.
template <class Step>
double median_milliseconds(const Step& step) {
  std::array<double, 3> times{};
  step();
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    step();
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[1];
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 2 ? std::atoi(argv[1]) : 0;
  if (threads > 0) at::set_num_threads(threads);
  for (int i = 2; i < std::max(argc, 3); ++i) {
    int steps = 0, batch = 0, classes = 0, labels = 0;
    if (threads <= 0 ||
        std::sscanf(argv[i], "%d,%d,%d,%d", &steps, &batch, &classes, &labels) != 4 ||
        std::min({steps, batch, classes - 1, labels}) <= 0) {
      std::fprintf(stderr, "usage: %s THREADS T,N,C,labels ...\n", argv[0]);
      return 2;
    }
    const at::Tensor logits = at::randn({steps, batch, classes}).requires_grad_();
    const at::Tensor targets = at::randint(1, classes, {batch, labels}, at::kLong);
    const at::Tensor frames = at::full({batch}, steps, at::kLong);
    const at::Tensor counts = at::full({batch}, labels, at::kLong);
    const double ours = median_milliseconds([&] {
      torch::autograd::grad({seqfuse::ctc_loss(logits, targets, frames, counts)}, {logits});
    });
    const double stock = median_milliseconds([&] {
      torch::autograd::grad({at::ctc_loss(logits.log_softmax(2), targets, frames, counts)},
                            {logits});
    });
    std::printf("%-24s ours %9.2f ms  stock %9.2f ms  %6.2fx\n", argv[i], ours, stock,
                stock / ours);
  }
}
