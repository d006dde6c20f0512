#include "drivers/reduce.h"

#include <ATen/ops/abs.h>
#include <c10/core/DeviceGuard.h>

#include "drivers/reduce_list.h"
#include "drivers/reduce_pair.h"

namespace seqfuse::drivers {
namespace {

using reduce::Formula;
using Tensors = std::vector<at::Tensor>;

at::Tensor new_tensor(c10::SymIntArrayRef sizes, const at::Tensor& like, at::ScalarType type) {
  return at::empty_symint(sizes, like.options().dtype(type));
}

// The operators' kernels, each named after its operator.
struct Kernels {
  const ReduceBackend* backend;

  at::Tensor reduce(const at::Tensor& input, std::string_view op, double ord, at::IntArrayRef dim,
                    bool keepdim, args::OptionalDtype dtype) const {
    const args::AxisReduction checked = args::check_reduce(input, op, ord, dim, keepdim, dtype);
    at::Tensor result = new_tensor(checked.result_sizes, input, checked.result_type);
    if (backend == nullptr) return result;
    if (input.numel() == 0)
      return result.fill_(checked.statistic.kind == Statistic::kMean ? NAN : 0);
    const c10::DeviceGuard guard(input.device());
    const int64_t count = input.numel() / result.numel();
    Statistic statistic = checked.statistic;
    if (count == 1 && statistic.kind == Statistic::kNorm && statistic.order != 0) {
      statistic.order = 1;  // the magnitude, exactly and at the least cost
      if (input.numel() >= backend->fewest_for_abs && input.dtype() == result.dtype()) {
        at::Tensor alike = result.view(input.sizes());
        at::abs_out(alike, input);
        return result;
      }
    }
    reduce_axes(*backend, reduction_of(statistic, count, checked.result_type), input,
                checked.reduced, result);
    return result;
  }

  at::Tensor reduce_backward(const at::Tensor& grad, const at::Tensor& input,
                             const std::optional<at::Tensor>& result, std::string_view op,
                             double ord, at::IntArrayRef dim, bool keepdim) const {
    const args::AxisReduction checked = args::check_reduce(input, op, ord, dim, keepdim, {});
    const at::Tensor norm =
        args::check_upstream(checked.statistic, grad, result, checked.result_sizes, input);
    at::Tensor gradient = at::empty_like(input);
    if (backend == nullptr || input.numel() == 0) return gradient;
    const c10::DeviceGuard guard(input.device());
    if (grad.numel() == 1 && input.is_non_overlapping_and_dense()) {
      differentiate_list(*backend, checked.statistic, grad, input, norm, gradient);
    } else {
      differentiate_axes(*backend, checked, grad, input, norm, gradient);
    }
    return gradient;
  }

  at::Tensor reduce_list(at::TensorList inputs, std::string_view op, double ord,
                         args::OptionalDtype dtype) const {
    const Statistic statistic = args::check_statistic(op, ord);
    const auto type =
        args::check_result_type(statistic.name, args::check_list(statistic, inputs), dtype);
    at::Tensor result = new_tensor({}, inputs[0], type);
    fill_from_list(statistic, inputs, result);
    return result;
  }

  Tensors reduce_list_backward(const at::Tensor& grad, at::TensorList inputs,
                               const std::optional<at::Tensor>& result, std::string_view op,
                               double ord, bool packed) const {
    const Statistic statistic = args::check_statistic(op, ord);
    args::check_list({Statistic::kL2Loss, statistic.name, 2}, inputs);  // which may all be empty
    const at::Tensor norm = args::check_upstream(statistic, grad, result, {}, inputs[0]);
    Tensors gradients = packed && backend != nullptr ? pack_small(inputs) : Tensors(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = at::empty_like(inputs[i]);
    }
    if (backend == nullptr) return gradients;
    const c10::DeviceGuard guard(grad.device());
    differentiate_list(*backend, statistic, grad, inputs, norm, gradients);
    return gradients;
  }

  at::Tensor mse_loss(const at::Tensor& input, const at::Tensor& target,
                      std::string_view reduction) const {
    const args::SquaredError checked = args::check_mse_loss(input, target, reduction);
    at::Tensor result = !checked.is_reduced && checked.spans(input)
                            ? at::empty_like(input)
                            : new_tensor(checked.result_sizes(), input, checked.result_type);
    if (backend == nullptr) return result;
    const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(checked.sizes);
    const int64_t count = c10::multiply_integers(sizes);
    if (count == 0) return result.fill_(checked.is_mean ? NAN : 0);
    const c10::DeviceGuard guard(input.device());
    if (checked.is_reduced) {
      const auto squares = averaged({.fold = reduce::Fold::kSquares}, checked.is_mean ? count : 1);
      reduce_differences(*backend, squares, pair_terms(input, target), sizes, result);
    } else {
      map(*backend, {Formula::kSquaredDifference, input, target}, result);
    }
    return result;
  }

  // The gradient of `input`. That of `target` comes from swapping the two.
  at::Tensor mse_loss_backward(const at::Tensor& grad, const at::Tensor& input,
                               const at::Tensor& target, std::string_view reduction) const {
    const args::SquaredError checked = args::check_mse_loss(input, target, reduction);
    args::check_companion(args::kMseLoss, "grad", grad, checked.result_sizes(), input);
    at::Tensor gradient = checked.spans(input)
                              ? at::empty_like(input)
                              : new_tensor(input.sym_sizes(), input, input.scalar_type());
    if (backend == nullptr) return gradient;
    const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(checked.sizes);
    const int64_t count = c10::multiply_integers(sizes);
    if (count == 0) return gradient.zero_();
    const c10::DeviceGuard guard(input.device());
    const double scale = checked.is_mean ? 2 / static_cast<double>(count) : 2;
    const Terms terms = pair_terms(input, target, grad, scale);
    if (checked.spans(input)) {
      map(*backend, terms, gradient);
    } else {
      reduce_differences(*backend, {}, terms, sizes, gradient);
    }
    return gradient;
  }

  // The norm, and the same in float64, which holds it even where float32 does not.
  std::tuple<at::Tensor, at::Tensor> total_norm(at::TensorList grads, double ord) const {
    const Statistic statistic = args::check_norm(args::kClipGradNorm, ord);
    const at::ScalarType type = args::check_list(statistic, grads);
    at::Tensor norm = new_tensor({}, grads[0], type), wide = new_tensor({}, grads[0], at::kDouble);
    fill_from_list(statistic, grads, norm, wide);
    return {std::move(norm), std::move(wide)};
  }

  void clip(at::TensorList grads, const at::Tensor& norm, double max_norm,
            bool error_if_nonfinite) const {
    args::check_list(args::check_norm(args::kClipGradNorm, 2), grads);
    args::check_companion(args::kClipGradNorm, "norm", norm, {}, grads[0]);
    if (backend == nullptr) return;
    if (error_if_nonfinite) args::check_finite(norm);
    const c10::DeviceGuard guard(norm.device());
    const at::NoGradGuard no_grad;
    clip_tensors(*backend, grads, norm, max_norm);
  }

  void fill_from_list(const Statistic& statistic, at::TensorList inputs, const at::Tensor& result,
                      const at::Tensor& unrounded = {}) const {
    if (backend == nullptr) return;
    const c10::DeviceGuard guard(result.device());
    const at::NoGradGuard no_grad;
    reduce_tensors(*backend, reduction_of(statistic, 1, result.scalar_type()), inputs, result,
                   unrounded);
  }
};

template <class Result, class... Arguments>
auto bound(const Kernels& kernels, Result (Kernels::*kernel)(Arguments...) const) {
  return [kernels, kernel](Arguments... arguments) { return (kernels.*kernel)(arguments...); };
}

}  // namespace

void register_reductions(torch::Library& library, const ReduceBackend* backend) {
  const Kernels kernels{backend};
  library.impl("_reduce", bound(kernels, &Kernels::reduce));
  library.impl("_reduce_backward", bound(kernels, &Kernels::reduce_backward));
  library.impl("_reduce_list", bound(kernels, &Kernels::reduce_list));
  library.impl("_reduce_list_backward", bound(kernels, &Kernels::reduce_list_backward));
  library.impl("mse_loss", bound(kernels, &Kernels::mse_loss));
  library.impl("_mse_loss_backward", bound(kernels, &Kernels::mse_loss_backward));
  library.impl("_total_norm", bound(kernels, &Kernels::total_norm));
  library.impl("_clip_", bound(kernels, &Kernels::clip));
}

}  // namespace seqfuse::drivers
