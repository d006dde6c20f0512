// The dispatcher's entries for one LSTM layer. args/lstm.h describes them.
#pragma once

#include "args/lstm_backend.h"
#include "ops/dispatch.h"

namespace seqfuse::ops {

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline const auto& lstm_layer() {
  static const auto op =
      find_operator<decltype(args::LstmMetaKernels::forward)>("seqfuse::_lstm_layer");
  return op;
}

inline const auto& lstm_layer_backward(bool is_last) {
  using Kernel = decltype(args::LstmMetaKernels::backward<false>);
  static const auto repeatable = find_operator<Kernel>("seqfuse::_lstm_layer_backward");
  static const auto last = find_operator<Kernel>("seqfuse::_lstm_layer_last_backward");
  return is_last ? last : repeatable;
}

}  // namespace seqfuse::ops
