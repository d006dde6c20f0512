#include <gtest/gtest.h>
#include <seqfuse/nn/lstm.h>
#include <torch/cuda.h>
#include <torch/nn/modules/rnn.h>
#include <torch/serialize.h>

#include <sstream>

namespace {

using torch::nn::LSTMOptions;

class Lstm : public testing::TestWithParam<torch::DeviceType> {
 protected:
  void SetUp() override {
    if (GetParam() == torch::kCUDA && !torch::cuda::is_available()) {
      GTEST_SKIP() << "needs a CUDA GPU";
    }
  }

  // The same seed gives our module and the stock one the same weights.
  template <class Module, class... Arguments>
  static Module make(const Arguments&... arguments) {
    at::manual_seed(0);
    Module module(arguments...);
    module->to(GetParam(), torch::kDouble);
    return module;
  }

  static torch::Tensor random(torch::IntArrayRef shape) {
    return torch::randn(shape, torch::device(GetParam()).dtype(torch::kDouble));
  }

  static double distance(const torch::Tensor& got, const torch::Tensor& want) {
    EXPECT_EQ(got.sizes(), want.sizes());
    return (got - want).abs().max().item<double>();
  }

  static constexpr double kTolerance = 1e-12;
  const LSTMOptions deep_ =
      LSTMOptions(3, 7).num_layers(2).bidirectional(true).proj_size(4).batch_first(true);
};

TEST_P(Lstm, MatchesTheStockModuleWithGradients) {
  auto ours = make<seqfuse::nn::LSTM>(deep_);
  auto stock = make<torch::nn::LSTM>(deep_);
  const auto input = random({2, 5, 3});
  const seqfuse::LSTMState hx{random({4, 2, 4}), random({4, 2, 7})};
  const auto [got, got_state] = ours(input, hx);
  const auto [want, want_state] = stock(input, hx);
  EXPECT_LT(distance(got, want), kTolerance);
  EXPECT_LT(distance(std::get<0>(got_state), std::get<0>(want_state)), kTolerance);

  (got.square().sum() + std::get<1>(got_state).sum()).backward();
  (want.square().sum() + std::get<1>(want_state).sum()).backward();
  ASSERT_EQ(ours->named_parameters().keys(), stock->named_parameters().keys());
  for (const auto& parameter : stock->named_parameters()) {
    const auto gradient = ours->named_parameters()[parameter.key()].grad();
    EXPECT_LT(distance(gradient, parameter->grad()), kTolerance) << parameter.key();
  }
}

TEST_P(Lstm, LengthsAndPackingMatchTheStockModule) {
  auto ours = make<seqfuse::nn::LSTM>(deep_);
  const auto input = random({3, 5, 3});
  const auto lengths = torch::tensor({2, 5, 3});
  const auto packed = torch::nn::utils::rnn::pack_padded_sequence(
      input, lengths, /*batch_first=*/true, /*enforce_sorted=*/false);
  const auto [want, want_state] = make<torch::nn::LSTM>(deep_)->forward_with_packed_input(packed);
  const auto [got, got_state] = ours->forward_with_packed_input(packed);
  EXPECT_LT(distance(got.data(), want.data()), kTolerance);
  EXPECT_LT(distance(std::get<1>(got_state), std::get<1>(want_state)), kTolerance);

  const auto padded = torch::nn::utils::rnn::pad_packed_sequence(want, /*batch_first=*/true);
  EXPECT_LT(distance(std::get<0>(ours(input, std::nullopt, lengths)), std::get<0>(padded)),
            kTolerance);
}

TEST_P(Lstm, TheFunctionReversesAndResets) {
  auto stock = make<torch::nn::LSTM>(3, 4);
  const auto input = random({6, 2, 3});
  auto resets = torch::zeros({6, 2}, torch::kBool);
  resets[4] = true;
  const auto got = seqfuse::lstm(input, stock->parameters(), std::nullopt,
                                 seqfuse::LSTMFuncOptions().reverse(true).resets(resets));
  const auto want = std::get<0>(stock(input.slice(0, 0, 4).flip(0)));
  EXPECT_LT(distance(got.output.slice(0, 0, 4), want.flip(0)), kTolerance);
  EXPECT_LT(distance(got.h_n[0], want[3]), kTolerance);
}

TEST_P(Lstm, LoadsTheStockModulesArchiveAndClones) {
  auto stock = make<torch::nn::LSTM>(deep_);
  std::stringstream archive;
  torch::save(stock, archive);
  auto ours = make<seqfuse::nn::LSTM>(deep_);
  ours->reset_parameters();
  const auto input = random({2, 5, 3});
  const auto want = std::get<0>(stock(input));
  EXPECT_GT(distance(std::get<0>(ours(input)), want), 1e-3);

  torch::load(ours, archive);
  const auto copy = std::dynamic_pointer_cast<seqfuse::nn::LSTMImpl>(ours->clone());
  ours->reset_parameters();
  EXPECT_LT(distance(std::get<0>(copy->forward(input)), want), kTolerance);
}

TEST_P(Lstm, RefusesBadArguments) {
  auto ours = make<seqfuse::nn::LSTM>(3, 4);
  EXPECT_THROW(ours(random({5, 2, 4})), c10::Error);
  EXPECT_THROW(ours(random({5, 2, 3}), std::nullopt, torch::tensor({6, 1})), c10::Error);
  EXPECT_THROW(seqfuse::nn::LSTM(deep_, /*reverse=*/true), c10::Error);
}

INSTANTIATE_TEST_SUITE_P(Devices, Lstm, testing::Values(torch::kCPU, torch::kCUDA));

}  // namespace
