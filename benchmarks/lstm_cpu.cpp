// lstm_cpu.py's comparison from C++: seqfuse::nn::LSTM against torch::nn::LSTM on the CPU, forward
// plus backward in float32, on equal lengths and on lengths uniform in [T/2, T].
#include <ATen/Parallel.h>
#include <seqfuse/nn/lstm.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/rnn.h>
#include <torch/utils.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

namespace {

struct Shape {
  int64_t steps, batch, features, hidden, layers, directions;
};

bool parse(const char* text, Shape& s) {
  return std::sscanf(text, "%" SCNd64 ",%" SCNd64 ",%" SCNd64 ",%" SCNd64 ",%" SCNd64 ",%" SCNd64,
                     &s.steps, &s.batch, &s.features, &s.hidden, &s.layers, &s.directions) == 6 &&
         std::min({s.steps, s.batch, s.features, s.hidden, s.layers, s.directions}) > 0 &&
         s.directions <= 2;
}

// The median of three steps after one to warm up, in milliseconds.
double time_training(const at::Tensor& input, const torch::nn::Module& module,
                     const std::function<at::Tensor()>& forward) {
  std::vector<at::Tensor> leaves = module.parameters();
  leaves.push_back(input);
  at::Tensor upstream;
  std::array<double, 4> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    const at::Tensor output = forward();
    if (!upstream.defined()) upstream = torch::randn_like(output);
    torch::autograd::grad({output}, leaves, {upstream});
    const auto elapsed = std::chrono::steady_clock::now() - start;
    time = std::chrono::duration<double, std::milli>(elapsed).count();
  }
  std::sort(times.begin() + 1, times.end());
  return times[2];
}

void compare(const char* name, const Shape& shape) {
  const auto options = torch::nn::LSTMOptions(shape.features, shape.hidden)
                           .num_layers(shape.layers)
                           .bidirectional(shape.directions == 2);
  torch::manual_seed(0);
  seqfuse::nn::LSTM ours(options);
  torch::manual_seed(0);
  torch::nn::LSTM stock(options);
  const auto x = torch::randn({shape.steps, shape.batch, shape.features}, torch::requires_grad());
  const auto lengths = torch::randint(std::max<int64_t>(shape.steps / 2, 1), shape.steps + 1,
                                      {shape.batch}, torch::kLong);

  const auto report = [&](const char* mode, const auto& run_ours, const auto& run_stock) {
    const double our_time = time_training(x, *ours, run_ours);
    const double stock_time = time_training(x, *stock, run_stock);
    std::printf("%-24s %-6s ours %9.2f ms  stock %9.2f ms  %6.2fx\n", name, mode, our_time,
                stock_time, stock_time / our_time);
    std::fflush(stdout);
  };
  report(
      "equal", [&] { return std::get<0>(ours(x)); }, [&] { return std::get<0>(stock(x)); });
  report(
      "ragged", [&] { return std::get<0>(ours(x, std::nullopt, lengths)); },
      [&] {
        const auto packed = torch::nn::utils::rnn::pack_padded_sequence(
            x, lengths, /*batch_first=*/false, /*enforce_sorted=*/false);
        return std::get<0>(stock->forward_with_packed_input(packed)).data();
      });
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 2 ? std::atoi(argv[1]) : 0;
  std::vector<Shape> shapes(std::max(argc - 2, 0));
  bool is_valid = threads > 0;
  for (size_t i = 0; i < shapes.size(); ++i) is_valid = is_valid && parse(argv[i + 2], shapes[i]);
  if (!is_valid) {
    std::fprintf(stderr, "usage: %s THREADS T,N,input,H,layers,directions ...\n", argv[0]);
    return 2;
  }
  at::set_num_threads(threads);
  for (size_t i = 0; i < shapes.size(); ++i) compare(argv[i + 2], shapes[i]);
}
