// The two operators under seqfuse::ctc_loss, for a batch. ops/ctc.cpp has their schemas.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace seqfuse::ops {

// Returns the loss and, for the gradient if `save` is set, the workspace and a copy of the lengths
// and labels. The last `padding` classes are no labels, and their scores need to be -inf.
std::tuple<at::Tensor, at::Tensor, at::Tensor> ctc_loss_forward(
    const at::Tensor& log_probs, const at::Tensor& targets, const at::Tensor& input_lengths,
    const at::Tensor& target_lengths, int64_t blank, int64_t reduction, bool zero_infinity,
    bool normalize, bool stock_gradient, std::optional<int64_t> longest, bool save,
    int64_t padding = 0);

at::Tensor ctc_loss_backward(const at::Tensor& grad_output, const at::Tensor& workspace,
                             const at::Tensor& kept, const at::Tensor& log_probs, int64_t blank,
                             int64_t reduction, bool normalize, bool stock_gradient);

}  // namespace seqfuse::ops
