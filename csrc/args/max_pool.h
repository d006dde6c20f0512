// The arguments of seqfuse::max_pool and its backward, and what a backend gets of them.
#pragma once

#include <tuple>

#include "args/window.h"

namespace seqfuse::args {

struct PoolArguments {
  int64_t dims;
  at::IntArrayRef kernel_size, stride, padding, dilation;  // no stride means the kernel's size
  bool ceil_mode;
};

WindowShape check_pool(const at::Tensor& input, const PoolArguments& arguments);

// Dense tensors in the problem's one layout, none of them empty.
struct PoolCall {
  WindowProblem problem;
  const void* source;  // the input, or the output's gradient
  void* result;        // the output, or the input's gradient
  void* positions;     // see core/window.h. Forward writes them, unless null.
  int64_t* indices;    // forward, or null
  at::Device device;
};

// Null for the Meta device.
using PoolBackend = void (*)(const PoolCall&);

// The output, the indices and the positions. The last two are undefined unless asked for.
using PoolResult = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

PoolResult run_pool(PoolBackend backend, const at::Tensor& input, const PoolArguments& arguments,
                    bool return_indices, bool save);
at::Tensor run_pool_backward(PoolBackend backend, const at::Tensor& grad_output,
                             const at::Tensor& positions, c10::SymIntArrayRef input_size,
                             bool channels_last, const PoolArguments& arguments);

// The dispatcher's kernels for a backend.
template <PoolBackend kBackend = nullptr>
PoolResult pool_kernel(const at::Tensor& input, int64_t dims, at::IntArrayRef kernel_size,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                       bool ceil_mode, bool return_indices, bool save) {
  return run_pool(kBackend, input, {dims, kernel_size, stride, padding, dilation, ceil_mode},
                  return_indices, save);
}

template <PoolBackend kBackend = nullptr>
at::Tensor pool_backward_kernel(const at::Tensor& grad_output, const at::Tensor& positions,
                                c10::SymIntArrayRef input_size, bool channels_last, int64_t dims,
                                at::IntArrayRef kernel_size, at::IntArrayRef stride,
                                at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  return run_pool_backward(kBackend, grad_output, positions, input_size, channels_last,
                           {dims, kernel_size, stride, padding, dilation, ceil_mode});
}

}  // namespace seqfuse::args
