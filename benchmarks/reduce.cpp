// reduce.py's CPU goals from C++: the L2 loss forward plus backward, and clipping, beside LibTorch.
#include <ATen/Parallel.h>
#include <seqfuse/reduce.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/utils/clip_grad.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <functional>

namespace {

double median_milliseconds(const std::function<void()>& step) {
  std::array<double, 7> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    step();
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void compare(const char* work, at::ScalarType type, const std::function<void()>& ours,
             const std::function<void()>& stock) {
  const double our_time = median_milliseconds(ours), stock_time = median_milliseconds(stock);
  std::printf("%-20s %-9s ours %7.2f ms  stock %7.2f ms  %5.2fx\n", work, c10::toString(type),
              our_time, stock_time, stock_time / our_time);
}

}  // namespace

int main() {
  std::printf("%d threads, which OMP_NUM_THREADS sets\n", at::get_num_threads());
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const at::Tensor x = at::randn({1 << 24}, type).requires_grad_();
    compare(
        "L2 loss of 2^24", type, [&] { torch::autograd::grad({seqfuse::l2_loss(x)}, {x}); },
        [&] { torch::autograd::grad({x.square().sum() / 2}, {x}); });
  }
  for (const at::ScalarType type : {at::kBFloat16, at::kFloat}) {
    std::vector<at::Tensor> parameters(1000);
    for (at::Tensor& parameter : parameters) {
      parameter = at::randn({4096}, type);
      parameter.mutable_grad() = parameter.clone();
    }
    // A negative limit flips the gradients on every call, so no call can skip the scaling.
    compare(
        "clip 1,000 of 4,096", type, [&] { seqfuse::clip_grad_norm_(parameters, -1); },
        [&] { torch::nn::utils::clip_grad_norm_(parameters, -1); });
  }
}
