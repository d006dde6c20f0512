#include "args/reduce_backend.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include "args/reduce_layout.h"
#include "core/integer.h"

namespace seqfuse::args {
namespace {

using reduce::Formula;
using Tensors = std::vector<at::Tensor>;

const Statistic kCountTies{Statistic::kNorm, "vector_norm", 1};

at::Tensor new_tensor(c10::SymIntArrayRef sizes, const at::Tensor& like, at::ScalarType type) {
  return at::empty_symint(sizes, like.options().dtype(type));
}

AxisFlags all_axes(const at::Tensor& tensor) { return AxisFlags(tensor.dim(), true); }

// Adds a dense tensor to a list.
void append(std::vector<reduce::Segment>& list, const at::Tensor& input, void* output = nullptr) {
  if (input.numel() == 0) return;
  list.push_back({input.const_data_ptr(), output, input.numel(), dtype_of(input)});
}

// As empty_like for each small, dense tensor, but cut from one allocation a dtype: one each would
// cost more than all else that is done to them. Other entries are undefined.
Tensors pack_small(at::TensorList tensors) {
  constexpr int64_t kMostElements = 1 << 16, kAlignment = 32;
  const auto room = [](const at::Tensor& tensor) {
    const bool is_packed = tensor.numel() <= kMostElements && tensor.is_non_overlapping_and_dense();
    return is_packed ? round_up(tensor.numel(), kAlignment) : 0;
  };
  struct Pool {
    at::Tensor memory;
    int64_t left = 0;
  };
  std::array<Pool, 4> pools;
  const auto pool_of = [&](const at::Tensor& tensor) -> Pool& {
    return pools[static_cast<size_t>(dtype_of(tensor))];
  };
  for (const at::Tensor& tensor : tensors) pool_of(tensor).left += room(tensor);
  Tensors parts(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (room(tensor) == 0) continue;
    auto& [memory, left] = pool_of(tensor);
    if (!memory.defined()) memory = at::empty({left}, tensor.options());
    parts[i] = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(memory.storage()),
                                                        memory.key_set(), memory.dtype());
    parts[i].unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                          memory.numel() - left);
    left -= room(tensor);
  }
  return parts;
}

// The operators' kernels, each named after its operator.
class Kernels {
 public:
  explicit Kernels(const reduce::Backend* backend) : backend_(backend) {}

  at::Tensor reduce(const at::Tensor& input, std::string_view op, double ord, at::IntArrayRef dim,
                    bool keepdim, OptionalDtype dtype) const {
    const AxisReduction checked = check_reduce(input, op, ord, dim, keepdim, dtype);
    at::Tensor result = new_tensor(checked.result_sizes, input, checked.result_type);
    if (backend_ == nullptr) return result;
    const c10::DeviceGuard guard(input.device());
    reduce_axes(checked.statistic, input, checked.reduced, result);
    return result;
  }

  at::Tensor reduce_backward(const at::Tensor& grad, const at::Tensor& input,
                             const std::optional<at::Tensor>& result, std::string_view op,
                             double ord, at::IntArrayRef dim, bool keepdim) const {
    const AxisReduction checked = check_reduce(input, op, ord, dim, keepdim, {});
    const at::Tensor norm =
        check_saved(checked.statistic, grad, result, checked.result_sizes, input);
    at::Tensor gradient = at::empty_like(input);
    if (backend_ == nullptr || input.numel() == 0) return gradient;
    const c10::DeviceGuard guard(input.device());
    if (grad.numel() == 1 && input.is_non_overlapping_and_dense()) {
      differentiate_list(checked.statistic, grad, input, norm, gradient);
    } else {
      differentiate_axes(checked, grad, input, norm, gradient);
    }
    return gradient;
  }

  at::Tensor reduce_list(at::TensorList inputs, std::string_view op, double ord,
                         OptionalDtype dtype) const {
    const Statistic statistic = check_statistic(op, ord);
    const auto type = check_result_type(statistic.name, check_list(statistic, inputs), dtype);
    at::Tensor result = new_tensor({}, inputs[0], type);
    if (backend_ != nullptr) reduce_tensors(statistic, inputs, result);
    return result;
  }

  Tensors reduce_list_backward(const at::Tensor& grad, at::TensorList inputs,
                               const std::optional<at::Tensor>& result, std::string_view op,
                               double ord, bool packed) const {
    const Statistic statistic = check_statistic(op, ord);
    check_list({Statistic::kL2Loss, statistic.name, 2}, inputs);  // those that need a gradient
    const at::Tensor norm = check_saved(statistic, grad, result, {}, inputs[0]);
    Tensors gradients = packed && backend_ != nullptr ? pack_small(inputs) : Tensors(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = at::empty_like(inputs[i]);
    }
    if (backend_ == nullptr) return gradients;
    const c10::DeviceGuard guard(grad.device());
    differentiate_list(statistic, grad, inputs, norm, gradients);
    return gradients;
  }

  at::Tensor mse_loss(const at::Tensor& input, const at::Tensor& target,
                      std::string_view reduction) const {
    const SquaredError checked = check_mse_loss(input, target, reduction);
    const c10::OptionalDeviceGuard guard(device_of(input));
    if (!checked.is_reduced) {
      return map_pair(Formula::kSquaredDifference, checked, input, target, {}, 1,
                      checked.result_type);
    }
    at::Tensor result = new_tensor({}, input, checked.result_type);
    if (backend_ == nullptr) return result;
    const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(checked.sizes);
    const int64_t count = c10::multiply_integers(sizes);
    if (count == 0) return result.fill_(checked.is_mean ? NAN : 0);
    const at::Tensor& larger = input.numel() >= target.numel() ? input : target;
    Walk walk(sizes,
              memory_order(larger.dim() == std::ssize(sizes) ? larger : larger.expand(sizes)));
    reduce::Operand x = walk.operand(input), y = walk.operand(target);
    if (size_of(y.dtype) > size_of(x.dtype)) std::swap(x, y);
    const reduce::Reduction squares{.fold = reduce::Fold::kSquares,
                                    .is_precise = checked.result_type == at::kDouble};
    backend_->reduce_differences(
        {averaged(squares, checked.is_mean ? count : 1), count, x, y, result_of(result)});
    return result;
  }

  // The gradient of `input`. That of `target` comes from swapping the two.
  at::Tensor mse_loss_backward(const at::Tensor& grad, const at::Tensor& input,
                               const at::Tensor& target, std::string_view reduction) const {
    const SquaredError checked = check_mse_loss(input, target, reduction);
    check_companion(kMseLoss, "grad", grad, checked.result_sizes(), input);
    const c10::OptionalDeviceGuard guard(device_of(input));
    const at::ScalarType type = input.scalar_type();
    double scale = 2;
    if (backend_ != nullptr && checked.is_mean) {
      scale /= static_cast<double>(c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(checked.sizes)));
    }
    if (input.sym_sizes() == c10::SymIntArrayRef(checked.sizes)) {
      return map_pair(Formula::kDifference, checked, input, target, grad, scale, type);
    }
    at::Tensor gradient = new_tensor(input.sym_sizes(), input, type);
    if (backend_ == nullptr) return gradient;
    // The terms are not rounded to half precision before they are summed.
    const at::Tensor terms =
        map_pair(Formula::kDifference, checked, input, target, grad, scale, accumulator_type(type));
    AxisFlags broadcast = all_axes(terms);
    for (int64_t back = 1; back <= input.dim(); ++back) {
      broadcast[terms.dim() - back] = input.size(-back) == 1;
    }
    reduce_axes({Statistic::kSum, kMseLoss, 1}, terms, broadcast, gradient);
    return gradient;
  }

  // The norm, and the same in float64, which holds it even where float32 does not.
  std::tuple<at::Tensor, at::Tensor> total_norm(at::TensorList grads, double ord) const {
    const Statistic statistic = check_norm(kClipGradNorm, ord);
    const at::ScalarType type = check_list(statistic, grads);
    at::Tensor norm = new_tensor({}, grads[0], type), wide = new_tensor({}, grads[0], at::kDouble);
    if (backend_ != nullptr) reduce_tensors(statistic, grads, norm, wide);
    return {std::move(norm), std::move(wide)};
  }

  void clip(at::TensorList grads, const at::Tensor& norm, double max_norm) const {
    check_list(check_norm(kClipGradNorm, 2), grads);
    check_companion(kClipGradNorm, "norm", norm, {}, grads[0]);
    if (backend_ == nullptr) return;
    const c10::DeviceGuard guard(norm.device());
    const at::NoGradGuard no_grad;
    const reduce::ListMap map{Formula::kProduct, 2, number_of(norm), {}, true, max_norm};
    std::vector<reduce::Segment> list;
    list.reserve(grads.size());
    for (const at::Tensor& grad : grads) {
      grad.unsafeGetTensorImpl()->bump_version();
      if (grad.is_non_overlapping_and_dense()) {
        append(list, grad, grad.mutable_data_ptr());
      } else {
        const at::Tensor copy = grad.contiguous();
        map_tensors(map, copy, copy);
        grad.copy_(copy);
      }
    }
    // Gradients that share memory are scaled one after the other, as stock PyTorch scales them.
    std::ranges::sort(list, {}, &reduce::Segment::input);
    size_t apart = 0;
    const void* end = nullptr;
    for (const reduce::Segment segment : list) {
      if (std::less<>{}(segment.input, end)) {
        backend_->map_list({&segment, 1}, map);
      } else {
        end = static_cast<const char*>(segment.input) + segment.count * size_of(segment.dtype);
        list[apart++] = segment;
      }
    }
    if (apart > 0) backend_->map_list({list.data(), apart}, map);
  }

 private:
  std::optional<at::Device> device_of(const at::Tensor& tensor) const {
    return backend_ != nullptr ? std::optional(tensor.device()) : std::nullopt;
  }

  // Gives the saved norm, if the statistic is one.
  static at::Tensor check_saved(const Statistic& statistic, const at::Tensor& grad,
                                const std::optional<at::Tensor>& result, c10::SymIntArrayRef sizes,
                                const at::Tensor& input) {
    TORCH_CHECK_VALUE(!statistic.is_linear(), statistic.name, ": has no backward operator");
    check_companion(statistic.name, "grad", grad, sizes, input);
    if (statistic.kind != Statistic::kNorm) return {};
    TORCH_CHECK_VALUE(is_given(result), statistic.name, ": result is missing, but is needed");
    check_companion(statistic.name, "result", *result, sizes, input);
    return *result;
  }

  // Fills the contiguous `result`.
  void reduce_axes(const Statistic& statistic, const at::Tensor& input, const AxisFlags& reduced,
                   const at::Tensor& result) const {
    if (input.numel() == 0) {
      result.fill_(statistic.kind == Statistic::kMean ? NAN : 0);
      return;
    }
    const int64_t count = input.numel() / result.numel();
    const reduce::Reduction reduction = reduction_of(statistic, count, result.scalar_type());
    if (const auto problem = axis_problem(reduction, input, reduced, result)) {
      return backend_->reduce_axes(*problem);
    }
    AxisOrder kept_first(input.dim());
    std::iota(kept_first.begin(), kept_first.end(), 0);
    std::stable_partition(kept_first.begin(), kept_first.end(),
                          [&](int64_t axis) { return !reduced[axis]; });
    const at::Tensor matrix = input.permute(kept_first).reshape({result.numel(), count});
    reduce_axes(statistic, matrix, {false, true}, result);
  }

  void reduce_tensors(const Statistic& statistic, at::TensorList inputs, const at::Tensor& result,
                      const at::Tensor& unrounded = {}) const {
    const c10::DeviceGuard guard(result.device());
    const at::NoGradGuard no_grad;
    const reduce::Reduction reduction = reduction_of(statistic, 1, result.scalar_type());
    Tensors copies;
    std::vector<reduce::Segment> list;
    list.reserve(inputs.size());
    for (const at::Tensor& input : inputs) {
      const bool is_dense = input.is_non_overlapping_and_dense();
      append(list, is_dense ? input : copies.emplace_back(input.contiguous()));
    }
    if (!list.empty() && reduction.fold != reduce::Fold::kPowers) {
      reduce::Result where = result_of(result);
      if (unrounded.defined()) where.unrounded = unrounded.mutable_data_ptr<double>();
      return backend_->reduce_list(list, reduction, where);
    }
    // A norm of any order is that of its parts' norms, but counts add up.
    const at::Tensor parts = new_tensor({std::ssize(list)}, result, at::kDouble);
    double* part = parts.mutable_data_ptr<double>();
    for (const reduce::Segment& segment : list) {
      backend_->reduce_axes({reduction,
                             segment.input,
                             segment.dtype,
                             {},
                             {{segment.count, 1}},
                             {},
                             {part++, Dtype::kFloat64}});
    }
    const Statistic joint{Statistic::kNorm, statistic.name,
                          statistic.order == 0 ? 1 : statistic.order};
    reduce_axes(joint, parts, {true}, result);
    if (unrounded.defined()) reduce_axes(joint, parts, {true}, unrounded);
  }

  // `outputs` are as empty_like(inputs) gives them.
  void map_tensors(const reduce::ListMap& map, at::TensorList inputs,
                   at::TensorList outputs) const {
    std::vector<reduce::Segment> list;
    list.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool is_dense = inputs[i].is_non_overlapping_and_dense();
      append(list, is_dense ? inputs[i] : outputs[i].copy_(inputs[i]),
             outputs[i].mutable_data_ptr());
    }
    if (!list.empty()) backend_->map_list(list, map);
  }

  // The elements that tie for an infinite norm share its gradient: they are marked with their
  // signs, and the marks are divided by their number.
  void differentiate_list(const Statistic& statistic, const at::Tensor& grad, at::TensorList inputs,
                          const at::Tensor& norm, at::TensorList gradients) const {
    if (statistic.order == 0) {
      for (const at::Tensor& gradient : gradients) gradient.zero_();
    } else if (statistic.is_extreme()) {
      const at::Tensor ties = new_tensor({}, norm, norm.scalar_type());
      map_tensors({Formula::kTie, 1, number_of(norm), {}}, inputs, gradients);
      reduce_tensors(kCountTies, gradients, ties);
      map_tensors({Formula::kUnit, 1, number_of(ties), number_of(grad)}, gradients, gradients);
    } else {
      map_tensors({slope_of(statistic), statistic.order, number_of(norm), number_of(grad)}, inputs,
                  gradients);
    }
  }

  void differentiate_axes(const AxisReduction& checked, const at::Tensor& grad,
                          const at::Tensor& input, const at::Tensor& norm,
                          const at::Tensor& gradient) const {
    const Statistic& statistic = checked.statistic;
    const SymSizes sizes = reduced_sizes(input.sym_sizes(), checked.reduced, /*keepdim=*/true);
    const at::Tensor g = grad.view_symint(sizes),
                     y = norm.defined() ? norm.view_symint(sizes) : norm;
    if (statistic.order == 0) {
      gradient.zero_();
    } else if (statistic.is_extreme()) {
      const at::Tensor ties = new_tensor(sizes, norm, norm.scalar_type());
      map(Formula::kTie, input, y, {}, gradient);
      reduce_axes(kCountTies, gradient, checked.reduced, ties);
      map(Formula::kUnit, gradient, ties, g, gradient);
    } else {
      map(slope_of(statistic), input, statistic.order == 1 ? at::Tensor() : y, g, gradient,
          statistic.order);
    }
  }

  // Fills the dense `result`, to whose shape the operands broadcast.
  void map(Formula formula, const at::Tensor& x, const at::Tensor& y, const at::Tensor& g,
           const at::Tensor& result, double order = 2, double scale = 1) const {
    Walk walk(result.sizes(), memory_order(result));
    const auto narrowed = [&](const at::Tensor& other) {
      const bool is_wider =
          other.defined() && other.scalar_type() == at::kDouble && x.scalar_type() != at::kDouble;
      return is_wider ? other.to(at::kFloat) : other;
    };
    backend_->map({formula, order, scale, result.numel(), walk.operand(x),
                   walk.operand(narrowed(y)), walk.operand(narrowed(g)), result_of(result)});
  }

  at::Tensor map_pair(Formula formula, const SquaredError& checked, const at::Tensor& input,
                      const at::Tensor& target, const at::Tensor& grad, double scale,
                      at::ScalarType type) const {
    at::Tensor result = input.sym_sizes() == c10::SymIntArrayRef(checked.sizes)
                            ? at::empty_like(input, input.options().dtype(type))
                            : new_tensor(checked.sizes, input, type);
    if (backend_ == nullptr || result.numel() == 0) return result;
    // The arithmetic is that of x, and the formulas allow a swap at the price of a sign.
    if (target.scalar_type() == at::kDouble) {
      map(formula, target, input, grad, result, 2, -scale);
    } else {
      map(formula, input, target, grad, result, 2, scale);
    }
    return result;
  }

  const reduce::Backend* backend_;
};

template <class Result, class... Arguments>
auto bound(const Kernels& kernels, Result (Kernels::*kernel)(Arguments...) const) {
  return [kernels, kernel](Arguments... arguments) { return (kernels.*kernel)(arguments...); };
}

}  // namespace

void register_reduce_backend(torch::Library& library, const reduce::Backend* backend) {
  const Kernels kernels(backend);
  library.impl("_reduce", bound(kernels, &Kernels::reduce));
  library.impl("_reduce_backward", bound(kernels, &Kernels::reduce_backward));
  library.impl("_reduce_list", bound(kernels, &Kernels::reduce_list));
  library.impl("_reduce_list_backward", bound(kernels, &Kernels::reduce_list_backward));
  library.impl("mse_loss", bound(kernels, &Kernels::mse_loss));
  library.impl("_mse_loss_backward", bound(kernels, &Kernels::mse_loss_backward));
  library.impl("_total_norm", bound(kernels, &Kernels::total_norm));
  library.impl("_clip_", bound(kernels, &Kernels::clip));
}

}  // namespace seqfuse::args
