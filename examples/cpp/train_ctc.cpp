// Trains an LSTM with CTC and gradient clipping, with no Python in the process.
//
//   train_ctc [cpu|cuda]
//
// The task is to read strings of symbols from noisy signals, in which each symbol lasts a few
// frames and the strings differ in length.
#include <seqfuse/seqfuse.h>
#include <torch/cuda.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <exception>
#include <iostream>

namespace {

constexpr int64_t kClasses = 10;  // class 0 is the blank
constexpr int64_t kLongestString = 8;
constexpr int64_t kFramesPerSymbol = 4;
constexpr int64_t kHiddenSize = 32;
constexpr int64_t kBatchSize = 32;
constexpr int kSteps = 200;

struct Batch {
  torch::Tensor signals;  // (T, N, kClasses)
  torch::Tensor targets;  // (N, kLongestString)
  torch::Tensor signal_lengths, target_lengths;
};

Batch draw_batch(torch::Device device) {
  const auto integers = torch::dtype(torch::kLong).device(device);
  const auto targets = torch::randint(1, kClasses, {kBatchSize, kLongestString}, integers);
  const auto lengths = torch::randint(1, kLongestString + 1, {kBatchSize}, integers);
  auto frames = targets.t().repeat_interleave(kFramesPerSymbol, /*dim=*/0);
  frames.slice(/*dim=*/0, 0, frames.size(0), kFramesPerSymbol).zero_();  // a pause before each
  const auto clean = torch::one_hot(frames, kClasses).to(torch::kFloat);
  return {clean + 0.2 * torch::randn_like(clean), targets, lengths * kFramesPerSymbol, lengths};
}

struct Reader : torch::nn::Module {
  seqfuse::nn::LSTM lstm = register_module(
      "lstm", seqfuse::nn::LSTM(torch::nn::LSTMOptions(kClasses, kHiddenSize).bidirectional(true)));
  torch::nn::Linear classes =
      register_module("classes", torch::nn::Linear(2 * kHiddenSize, kClasses));

  // Logits: the loss and the decoder apply the log-softmax themselves.
  torch::Tensor forward(const Batch& batch) {
    return classes(std::get<0>(lstm(batch.signals, /*hx=*/std::nullopt, batch.signal_lengths)));
  }
};

double symbol_error_rate(Reader& reader, const Batch& batch) {
  const torch::NoGradGuard no_grad;
  const auto read = seqfuse::ctc_greedy_decode(reader.forward(batch), batch.signal_lengths);
  const auto errors =
      seqfuse::edit_distance(read.tokens, batch.targets, read.lengths, batch.target_lengths);
  return (errors.sum() / batch.target_lengths.sum()).item<double>();
}

void train(torch::Device device) {
  torch::manual_seed(0);
  Reader reader;
  reader.to(device);
  torch::optim::Adam optimizer(reader.parameters(), /*lr=*/0.02);

  for (int step = 1; step <= kSteps; ++step) {
    const Batch batch = draw_batch(device);
    const auto loss = seqfuse::ctc_loss(reader.forward(batch), batch.targets, batch.signal_lengths,
                                        batch.target_lengths);
    optimizer.zero_grad();
    loss.backward();
    seqfuse::clip_grad_norm_(reader.parameters(), /*max_norm=*/1.0);
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }
  std::cout << "symbol error rate on " << device << ": "
            << symbol_error_rate(reader, draw_batch(device)) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const char* best_device = torch::cuda::is_available() ? "cuda" : "cpu";
    train(torch::Device(argc > 1 ? argv[1] : best_device));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
