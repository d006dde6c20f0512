// The arguments of seqfuse::depthwise_conv and its backward, and what a backend gets of them.
#pragma once

#include <optional>
#include <tuple>

#include "args/window.h"

namespace seqfuse::args {

struct ConvArguments {
  const at::Tensor& input;
  const at::Tensor& weight;
  int64_t dims;
  at::IntArrayRef stride;
  at::OptionalIntArrayRef padding;  // none means "same"
  at::IntArrayRef dilation;
};

WindowShape check_conv(const ConvArguments& arguments, const std::optional<at::Tensor>& bias);

// Checked tensors, none of them empty. The results are dense, and so are weight and bias. A backend
// brings the input and the output's gradient to the layouts it wants, with `shape.dense`.
struct ConvCall {
  const WindowShape& shape;
  WindowProblem problem;
  at::Tensor input{}, weight{};
  at::Tensor bias{}, output{};  // forward; the bias may be undefined
  at::Tensor grad_output{};
  at::Tensor grad_input{}, grad_weight{}, grad_bias{};  // undefined unless needed
};

// Null for the Meta device.
using ConvBackend = void (*)(ConvCall&);
using ConvGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

at::Tensor run_conv(ConvBackend backend, const ConvArguments& arguments,
                    const std::optional<at::Tensor>& bias, std::optional<bool> channels_last);
ConvGradients run_conv_backward(ConvBackend backend, const ConvArguments& arguments,
                                const at::Tensor& grad_output, std::array<bool, 3> needs);

// The dispatcher's kernels for a backend.
template <ConvBackend kBackend = nullptr>
at::Tensor conv_kernel(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, int64_t dims, at::IntArrayRef stride,
                       at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                       std::optional<bool> channels_last) {
  return run_conv(kBackend, {input, weight, dims, stride, padding, dilation}, bias, channels_last);
}

template <ConvBackend kBackend = nullptr>
ConvGradients conv_backward_kernel(const at::Tensor& grad_output, const at::Tensor& input,
                                   const at::Tensor& weight, int64_t dims, at::IntArrayRef stride,
                                   at::OptionalIntArrayRef padding, at::IntArrayRef dilation,
                                   std::array<bool, 3> needs) {
  return run_conv_backward(kBackend, {input, weight, dims, stride, padding, dilation}, grad_output,
                           needs);
}

}  // namespace seqfuse::args
