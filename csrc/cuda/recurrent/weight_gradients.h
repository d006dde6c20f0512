// The gradients of a layer's parameters: sums over all frames.
#pragma once

#include "cuda/recurrent/layer.h"
#include "cuda/recurrent/products.h"
#include "cuda/recurrent/staging.h"

namespace seqfuse::cuda::recurrent {

class WeightGradients {
 public:
  // Before the steps. Gives `pass` what they have to fill, unless it has that, and adds the input
  // to `copies`.
  WeightGradients(const Context& context, const Layer& layer, Backward& pass, Copies& copies);

  // Of what the steps returned.
  void sum_biases(const Matrix& rows) const;

  void compute(const GateGradients& grad_gates, const Parameters* gradients, Copies& results) const;

  // The copy of the input, if there is one. It is free once `compute` has run.
  Matrix spare_rows() const { return input_.data == layer_.input.data ? Matrix{} : input_; }

 private:
  const Context& context_;
  const Layer& layer_;
  const Backward& pass_;
  Matrix input_, biases_;
  Matrix joined_;  // input_ and pass_.hidden_before side by side, or absent
};

}  // namespace seqfuse::cuda::recurrent
