// Argument checks and result shapes of the reductions. Sizes may be symbolic.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <optional>
#include <string_view>

#include "args/common.h"

namespace seqfuse::args {

using OptionalDtype = std::optional<at::ScalarType>;
using SymSizes = c10::SmallVector<c10::SymInt, 6>;

inline constexpr const char* kMseLoss = "mse_loss";
inline constexpr const char* kClipGradNorm = "clip_grad_norm_";

// What is computed: the `op` and `ord` arguments of the operators.
struct Statistic {
  enum Kind : uint8_t { kL2Loss, kSum, kMean, kNorm };
  Kind kind;
  const char* name;
  double order;

  bool is_linear() const { return kind == kSum || kind == kMean; }
  bool is_extreme() const { return kind == kNorm && std::isinf(order); }
  bool has_identity() const { return !is_extreme() && !(kind == kNorm && order < 0); }
};

inline Statistic check_norm(const char* op, double order) {
  TORCH_CHECK_VALUE(!std::isnan(order), op, ": the norm's order is nan, but needs to be a number");
  // Beyond this the norm is the extreme element to 10 digits, and powers of its rounding would
  // swamp the gradient.
  constexpr double kAsInfinite = 0x1p40;
  return {Statistic::kNorm, op, std::abs(order) > kAsInfinite ? order * INFINITY : order};
}

inline Statistic check_statistic(std::string_view op, double order) {
  if (op == "l2_loss") return {Statistic::kL2Loss, "l2_loss", 2};
  if (op == "sum") return {Statistic::kSum, "sum", 1};
  if (op == "mean") return {Statistic::kMean, "mean", 1};
  TORCH_CHECK_VALUE(op == "vector_norm", "seqfuse: op is '", op,
                    "', but needs to be 'l2_loss', 'sum', 'mean' or 'vector_norm'");
  return check_norm("vector_norm", order);
}

inline at::ScalarType check_result_type(const char* op, at::ScalarType natural,
                                        OptionalDtype dtype) {
  TORCH_CHECK_TYPE(!dtype || is_supported(*dtype), op, ": dtype is ", *dtype,
                   ", but needs to be float16, bfloat16, float32 or float64");
  return dtype.value_or(natural);
}

// A flag for each axis: whether it is reduced. No `dim` means all.
using AxisFlags = c10::SmallVector<bool, 16>;

inline AxisFlags check_dims(const char* op, int64_t rank, at::IntArrayRef dim) {
  const int64_t bound = std::max<int64_t>(rank, 1);  // a scalar takes 0 and -1
  AxisFlags reduced(bound, dim.empty());
  for (const int64_t axis : dim) {
    TORCH_CHECK_INDEX(axis >= -bound && axis < bound, op, ": dim is ", axis,
                      ", but needs to be in [", -bound, ", ", bound - 1, "]");
    TORCH_CHECK(!std::exchange(reduced[axis < 0 ? axis + bound : axis], true), op, ": dim is ", dim,
                ", but needs to name each axis at most once");
  }
  reduced.resize(rank);
  return reduced;
}

inline SymSizes reduced_sizes(c10::SymIntArrayRef sizes, const AxisFlags& reduced, bool keepdim) {
  SymSizes result;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (!reduced[axis] || keepdim) result.push_back(reduced[axis] ? 1 : sizes[axis]);
  }
  return result;
}

// The number of elements behind each element of the result.
inline c10::SymInt reduced_count(c10::SymIntArrayRef sizes, const AxisFlags& reduced) {
  c10::SymInt count = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (reduced[axis]) count *= sizes[axis];
  }
  return count;
}

struct AxisReduction {
  Statistic statistic;
  AxisFlags reduced;
  SymSizes result_sizes;
  at::ScalarType result_type;
};

inline AxisReduction check_reduce(const at::Tensor& input, std::string_view op, double ord,
                                  at::IntArrayRef dim, bool keepdim, OptionalDtype dtype) {
  const Statistic statistic = check_statistic(op, ord);
  check_floating(statistic.name, "input", input);
  const AxisFlags reduced = check_dims(statistic.name, input.dim(), dim);
  TORCH_CHECK(statistic.has_identity() || reduced_count(input.sym_sizes(), reduced) != 0,
              statistic.name, ": input has shape ", input.sym_sizes(), ", but a norm of order ",
              ord, " needs at least one element along the reduced axes");
  return {statistic, reduced, reduced_sizes(input.sym_sizes(), reduced, keepdim),
          check_result_type(statistic.name, accumulator_type(input.scalar_type()), dtype)};
}

// Gives the dtype of the list's result, unless one is asked for.
inline at::ScalarType check_list(const Statistic& statistic, at::TensorList tensors,
                                 bool on_one_device = true) {
  const char* op = statistic.name;
  TORCH_CHECK_VALUE(!statistic.is_linear(), op, ": input is a list, but needs to be a tensor");
  TORCH_CHECK_VALUE(!tensors.empty(), op, ": the list is empty, but needs a tensor");
  at::ScalarType type = at::kFloat;
  bool has_result = statistic.has_identity();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    TORCH_CHECK(tensor.defined(), op, ": tensor ", i, " is undefined, but needs values");
    if (!is_supported(tensor.scalar_type()) || tensor.layout() != at::kStrided ||
        (on_one_device && tensor.device() != tensors[0].device())) {
      const std::string name = "tensor " + std::to_string(i);
      check_floating(op, name.c_str(), tensor);
      TORCH_CHECK(tensor.layout() == at::kStrided, op, ": ", name, " has layout ", tensor.layout(),
                  ", but needs to be strided");
      check_device(op, name.c_str(), tensor, tensors[0].device());
    }
    if (tensor.scalar_type() == at::kDouble) type = at::kDouble;
    has_result = has_result || tensor.sym_numel() != 0;
  }
  TORCH_CHECK(has_result, op, ": all tensors are empty, but a norm of order ", statistic.order,
              " needs at least one element");
  return type;
}

// A gradient or a saved result, which a backward operator reads beside `input`.
inline void check_companion(const char* op, const char* name, const at::Tensor& tensor,
                            c10::SymIntArrayRef sizes, const at::Tensor& input) {
  check_floating(op, name, tensor);
  check_shape(op, name, tensor, sizes);
  check_device(op, name, tensor, input.device());
}

// Checks what a backward operator is given. Gives the norm, which is undefined for an L2 loss.
inline at::Tensor check_upstream(const Statistic& statistic, const at::Tensor& grad,
                                 const std::optional<at::Tensor>& result, c10::SymIntArrayRef sizes,
                                 const at::Tensor& input) {
  TORCH_CHECK_VALUE(!statistic.is_linear(), statistic.name, ": has no backward operator");
  check_companion(statistic.name, "grad", grad, sizes, input);
  if (statistic.kind != Statistic::kNorm) return {};
  TORCH_CHECK_VALUE(is_given(result), statistic.name, ": result is missing, but is needed");
  check_companion(statistic.name, "result", *result, sizes, input);
  return *result;
}

inline void check_finite(const at::Tensor& norm) {
  const auto value = norm.item<double>();
  TORCH_CHECK(std::isfinite(value), kClipGradNorm, ": the gradients' norm is ", value,
              ", which is non-finite, but error_if_nonfinite=True needs a finite one");
}

struct SquaredError {
  bool is_reduced, is_mean;
  SymSizes sizes;  // that input and target broadcast to
  at::ScalarType result_type;

  bool spans(const at::Tensor& tensor) const {
    return tensor.sym_sizes() == c10::SymIntArrayRef(sizes);
  }
  c10::SymIntArrayRef result_sizes() const { return is_reduced ? c10::SymIntArrayRef() : sizes; }
};

inline SquaredError check_mse_loss(const at::Tensor& input, const at::Tensor& target,
                                   std::string_view reduction) {
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", kMseLoss,
                    ": reduction is '", reduction, "', but needs to be 'mean', 'sum' or 'none'");
  check_floating(kMseLoss, "input", input);
  check_floating(kMseLoss, "target", target);
  check_device(kMseLoss, "target", target, input.device());
  SymSizes sizes(std::max(input.dim(), target.dim()));
  for (int64_t back = 1; back <= std::ssize(sizes); ++back) {
    const c10::SymInt a = back <= input.dim() ? input.sym_size(-back) : 1;
    const c10::SymInt b = back <= target.dim() ? target.sym_size(-back) : 1;
    TORCH_CHECK(a == b || a == 1 || b == 1, kMseLoss, ": target has shape ", target.sym_sizes(),
                ", but needs to broadcast with the input's ", input.sym_sizes());
    sizes[sizes.size() - back] = a == 1 ? b : a;
  }
  const bool is_reduced = reduction != "none";
  const at::ScalarType common = at::promoteTypes(input.scalar_type(), target.scalar_type());
  return {is_reduced, reduction == "mean", sizes,
          is_reduced ? accumulator_type(common) : input.scalar_type()};
}

}  // namespace seqfuse::args
