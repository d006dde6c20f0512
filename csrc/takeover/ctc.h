#pragma once

#include <ATen/core/Tensor.h>

namespace seqfuse::takeover {

// Whether PyTorch's CTC loss would hand the call to cuDNN, which normalizes the scores.
// `are_tensors` is whether it was given the lengths as tensors. Those on a GPU are waited for.
bool ctc_goes_to_cudnn(const at::Tensor& scores, const at::Tensor& targets,
                       const at::Tensor& input_lengths, const at::Tensor& target_lengths,
                       bool are_tensors, int64_t blank);

}  // namespace seqfuse::takeover
