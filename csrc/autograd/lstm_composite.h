#pragma once

#include "args/lstm.h"

namespace seqfuse::autograd {

// A layer's output, h_n and c_n from stock operators, one step at a time.
std::array<at::Tensor, 3> composite_lstm_layer(const args::LstmLayer& layer);

}  // namespace seqfuse::autograd
