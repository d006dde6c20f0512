// L2 loss, sums, means, norms, squared error and gradient clipping. Half input gives a float32
// result, and a result that fits its dtype never overflows or underflows on the way.
#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <optional>
#include <vector>

namespace seqfuse {

struct ReduceOptions {
  // The axes to reduce; all of them if empty.
  TORCH_ARG(std::vector<int64_t>, dim);
  TORCH_ARG(bool, keepdim) = false;
  // The result's.
  TORCH_ARG(std::optional<at::ScalarType>, dtype);
};

// sum(x²) / 2
at::Tensor l2_loss(const at::Tensor& input, const ReduceOptions& options = {});
at::Tensor sum(const at::Tensor& input, const ReduceOptions& options = {});
at::Tensor mean(const at::Tensor& input, const ReduceOptions& options = {});
at::Tensor vector_norm(const at::Tensor& input, double ord = 2, const ReduceOptions& options = {});

// One number for all elements of tensors on one device, whatever their shapes and dtypes.
at::Tensor l2_loss(at::TensorList inputs, std::optional<at::ScalarType> dtype = {});
at::Tensor vector_norm(at::TensorList inputs, double ord = 2,
                       std::optional<at::ScalarType> dtype = {});

at::Tensor mse_loss(const at::Tensor& input, const at::Tensor& target,
                    at::Reduction::Reduction reduction = at::Reduction::Mean);

// Scales the parameters' gradients so that their joint norm is at most `max_norm`, and returns the
// norm that they had: as a tensor, so that nothing waits for the GPU.
at::Tensor clip_grad_norm_(at::TensorList parameters, double max_norm, double norm_type = 2,
                           bool error_if_nonfinite = false);

}  // namespace seqfuse
