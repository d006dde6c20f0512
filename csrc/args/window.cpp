#include "args/window.h"

#include <limits>

#include "args/common.h"

namespace seqfuse::args {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();

}  // namespace

WindowShape::WindowShape(std::array<const char*, 2> names, const at::Tensor& input, int64_t dims)
    : op_(names.at(dims == 1 ? 0 : 1)), input_(&input), dims_(dims) {
  TORCH_CHECK(dims == 1 || dims == 2, op_, ": dims is ", dims, ", but needs to be 1 or 2");
  check_floating(op_, "input", input);
  TORCH_CHECK(input.dim() == dims + 1 || input.dim() == dims + 2, op_, ": input has shape ",
              input.sym_sizes(), ", but needs ", dims + 2, " dimensions, or ", dims + 1,
              " without a batch");
  TORCH_CHECK(channels() > 0, op_, ": input has shape ", input.sym_sizes(),
              ", but needs at least one channel");
}

void WindowShape::read(const char* name, at::IntArrayRef values, int64_t WindowSettings::*field,
                       int64_t least) {
  TORCH_CHECK(values.size() == 1 || std::ssize(values) == dims_, op_, ": ", name, " is ", values,
              ", but needs one integer", dims_ == 2 ? " or two" : "");
  for (int64_t i = 0; i < dims_; ++i) {
    const int64_t value = values[values.size() == 1 ? 0 : i];
    TORCH_CHECK(value >= least && value <= kLargest, op_, ": ", name, " is ", value,
                ", but needs to be in [", least, ", 2^31)");
    axis(i).*field = value;
  }
}

void WindowShape::check_fit() const {
  for (int64_t i = 0; i < dims_; ++i) {
    const int64_t dim = channel_dim() + 1 + i;
    TORCH_CHECK(axis(i).span() <= kLargest, op_, ": the dilated kernel spans ", axis(i).span(),
                " elements, but needs to span fewer than 2^31");
    TORCH_CHECK(input_->sym_size(dim) >= axis(i).least_input(), op_, ": input has shape ",
                input_->sym_sizes(), ", but with this kernel and padding dimension ", dim,
                " needs a size of at least ", axis(i).least_input());
  }
  const int64_t taps = axes_[0].kernel * axes_[1].kernel;
  TORCH_CHECK(taps < kLargest - 16, op_, ": the kernel has ", taps,
              " elements, but needs fewer than 2^31 - 17");
}

c10::SymDimVector WindowShape::output_sizes(const c10::SymInt& output_channels) const {
  c10::SymDimVector sizes(input_->sym_sizes().begin(), input_->sym_sizes().end());
  sizes[channel_dim()] = output_channels;
  for (int64_t i = 0; i < dims_; ++i) {
    c10::SymInt& size = sizes[channel_dim() + 1 + i];
    size = axis(i).output(size);
  }
  return sizes;
}

bool WindowShape::is_channels_last(const at::Tensor& tensor) const {
  const c10::SymInt channel_stride = tensor.sym_stride(channel_dim());
  // A width of 1 leaves its stride free, so then the rows decide.
  const int64_t inner = dims_ == 2 && tensor.sym_size(-1) == 1 ? -2 : -1;
  return tensor.sym_size(channel_dim()) > 1 && channel_stride > 0 &&
         channel_stride < tensor.sym_stride(inner);
}

c10::SymDimVector WindowShape::dense_strides(c10::SymIntArrayRef sizes, bool channels_last) const {
  c10::SymDimVector strides(sizes.size());
  c10::SymInt stride = 1;
  const auto place = [&](int64_t dim) {
    strides[dim] = stride;
    stride *= sizes[dim];
  };
  if (channels_last) place(channel_dim());
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (!channels_last || dim != channel_dim()) place(dim);
  }
  return strides;
}

at::Tensor WindowShape::empty(c10::SymIntArrayRef sizes, at::ScalarType type,
                              bool channels_last) const {
  return input_->new_empty_strided_symint(sizes, dense_strides(sizes, channels_last),
                                          input_->options().dtype(type));
}

at::Tensor WindowShape::dense(const at::Tensor& tensor, bool channels_last) const {
  const c10::SymDimVector strides = dense_strides(tensor.sym_sizes(), channels_last);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) == 1 || strides[dim] == tensor.stride(dim)) continue;
    return empty(tensor.sym_sizes(), tensor.scalar_type(), channels_last).copy_(tensor);
  }
  return tensor;
}

WindowProblem WindowShape::problem(const at::Tensor& output) const {
  const int64_t input_channels = input_->size(channel_dim());
  return {dtype_of(*input_),
          channel_dim() == 0 ? 1 : input_->size(0),
          input_channels,
          output.size(channel_dim()) / input_channels,
          Window(dims_ == 2 ? input_->size(-2) : 1, axes_[0]),
          Window(input_->size(-1), axes_[1]),
          is_channels_last(*input_),
          is_channels_last(output)};
}

}  // namespace seqfuse::args
