// The LSTM cell and its derivative, for scalars on a GPU and vectors on a CPU. `Math` supplies
// sigmoid and tanh at the accuracy that the caller needs.
#pragma once

#include "core/inline.h"

namespace seqfuse::lstm_cell {

constexpr int kGates = 4;

// In PyTorch's order.
template <class Real>
struct Gates {
  Real input, forget, candidate, output;
};

template <class Math, class Real>
SEQFUSE_INLINE Gates<Real> activate(const Gates<Real>& sums) {
  return {Math::sigmoid(sums.input), Math::sigmoid(sums.forget), Math::tanh(sums.candidate),
          Math::sigmoid(sums.output)};
}

template <class Real>
SEQFUSE_INLINE Real next_cell(const Gates<Real>& gates, Real cell_before) {
  return gates.forget * cell_before + gates.input * gates.candidate;
}

template <class Real>
SEQFUSE_INLINE Real hidden_state(const Gates<Real>& gates, Real tanh_cell) {
  return gates.output * tanh_cell;
}

// The gradients of the gates' sums. `grad_cell` comes in as the gradient of this step's cell from
// later steps, and leaves as that of `cell_before`.
template <class Real>
SEQFUSE_INLINE Gates<Real> cell_backward(const Gates<Real>& gates, Real cell_before, Real tanh_cell,
                                         Real grad_hidden, Real& grad_cell) {
  const auto [i, f, g, o] = gates;
  const Real total = grad_cell + grad_hidden * (o * (1 - tanh_cell * tanh_cell));
  grad_cell = total * f;
  return {total * (g * i * (1 - i)), total * (cell_before * f * (1 - f)), total * (i * (1 - g * g)),
          grad_hidden * (tanh_cell * o * (1 - o))};
}

}  // namespace seqfuse::lstm_cell
