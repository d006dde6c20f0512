// seqfuse::nn::LSTM against torch::nn::LSTM from C++: the eager time of forward
// plus backward in float32, on equal lengths and on lengths uniform in [T/2, T].
#include <seqfuse/nn/lstm.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/rnn.h>
#include <torch/utils.h>

#include <functional>

#include "harness.h"

namespace {

using namespace seqfuse::benchmarks;

double time_training(const at::Tensor& input, const torch::nn::Module& module,
                     const std::function<at::Tensor()>& forward) {
  std::vector<at::Tensor> leaves = module.parameters();
  leaves.push_back(input);
  at::Tensor upstream;
  return median_milliseconds([&] {
    const at::Tensor output = forward();
    if (!upstream.defined()) upstream = torch::randn_like(output);
    torch::autograd::grad({output}, leaves, {upstream});
  });
}

void compare(const std::string& name, const Sizes& sizes) {
  const int64_t steps = sizes[0], batch = sizes[1], features = sizes[2], directions = sizes[5];
  if (directions > 2) throw std::invalid_argument("there are at most two directions");
  const auto options = torch::nn::LSTMOptions(features, /*hidden_size=*/sizes[3])
                           .num_layers(sizes[4])
                           .bidirectional(directions == 2);
  torch::manual_seed(0);
  seqfuse::nn::LSTM ours(options);
  torch::manual_seed(0);
  torch::nn::LSTM stock(options);
  ours->to(device);
  stock->to(device);
  const auto x = torch::randn({steps, batch, features}, device).requires_grad_();
  const auto lengths =
      torch::randint(std::max<int64_t>(steps / 2, 1), steps + 1, {batch}, torch::kLong);

  const auto time_both = [&](const char* mode, const auto& run_ours, const auto& run_stock) {
    const double our_time = time_training(x, *ours, run_ours);
    report(name + ' ' + mode, our_time, time_training(x, *stock, run_stock));
  };
  time_both(
      "equal", [&] { return std::get<0>(ours(x)); }, [&] { return std::get<0>(stock(x)); });
  time_both(
      "ragged", [&] { return std::get<0>(ours(x, std::nullopt, lengths)); },
      [&] {
        const auto packed = torch::nn::utils::rnn::pack_padded_sequence(
            x, lengths, /*batch_first=*/false, /*enforce_sorted=*/false);
        return std::get<0>(stock->forward_with_packed_input(packed)).data();
      });
}

}  // namespace

int main(int argc, char** argv) {
  return compare_shapes(argc, argv, "T,N,input,H,layers,directions", compare);
}
