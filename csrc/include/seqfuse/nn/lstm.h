// A drop-in torch::nn::LSTM that also takes lengths and resets.
#pragma once

#include <seqfuse/lstm.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/options/rnn.h>
#include <torch/nn/pimpl.h>
#include <torch/nn/utils/rnn.h>

namespace seqfuse::nn {

// Its parameters have the stock module's names, order and initial values.
class LSTMImpl : public torch::nn::Cloneable<LSTMImpl> {
 public:
  using PackedSequence = torch::nn::utils::rnn::PackedSequence;

  LSTMImpl(int64_t input_size, int64_t hidden_size)
      : LSTMImpl(torch::nn::LSTMOptions(input_size, hidden_size)) {}
  // `reverse` makes a one-direction LSTM that reads from the last frame to the first.
  explicit LSTMImpl(const torch::nn::LSTMOptions& options, bool reverse = false);

  // LSTMFuncOptions describes `lengths` and `resets`.
  std::tuple<at::Tensor, LSTMState> forward(const at::Tensor& input,
                                            const std::optional<LSTMState>& hx = {},
                                            const std::optional<at::Tensor>& lengths = {},
                                            const std::optional<at::Tensor>& resets = {});

  std::tuple<PackedSequence, LSTMState> forward_with_packed_input(
      const PackedSequence& input, const std::optional<LSTMState>& hx = {});

  void reset() override;
  void reset_parameters();
  // Does nothing: the kernels read each weight where it lies.
  void flatten_parameters() {}
  void pretty_print(std::ostream& stream) const override;

  torch::nn::LSTMOptions options;
  bool reverse;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(std::optional<LSTMState>())},
                           {2, torch::nn::AnyValue(std::optional<at::Tensor>())},
                           {3, torch::nn::AnyValue(std::optional<at::Tensor>())})

 private:
  LSTMFuncOptions function_options() const;
};

TORCH_MODULE(LSTM);

}  // namespace seqfuse::nn
