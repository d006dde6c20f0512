// The dispatcher's entries for one LSTM layer. args/lstm.h describes them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "args/lstm_backend.h"

namespace seqfuse::ops {

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline const auto& lstm_layer() {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("seqfuse::_lstm_layer", "")
                             .typed<decltype(args::LstmMetaKernels::forward)>();
  return op;
}

inline const auto& lstm_layer_backward(bool is_last) {
  const auto find = [](const char* name) {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow(name, "")
        .typed<decltype(args::LstmMetaKernels::backward<false>)>();
  };
  static const auto repeatable = find("seqfuse::_lstm_layer_backward"),
                    last = find("seqfuse::_lstm_layer_last_backward");
  return is_last ? last : repeatable;
}

}  // namespace seqfuse::ops
