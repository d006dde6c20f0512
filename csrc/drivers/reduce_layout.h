// From tensors to the torch-free problems of core/reduce_problems.h.
#pragma once

#include <algorithm>
#include <numeric>

#include "args/reduce.h"
#include "drivers/reduce.h"

namespace seqfuse::drivers {

using args::AxisFlags;
using args::Statistic;
using AxisOrder = c10::SmallVector<int64_t, 6>;

inline constexpr reduce::Reduction kCountTies{.fold = reduce::Fold::kMagnitudes};

inline AxisFlags all_axes(const at::Tensor& tensor) { return AxisFlags(tensor.dim(), true); }

inline reduce::Reduction averaged(reduce::Reduction reduction, int64_t divisor) {
  reduction.divisor = static_cast<double>(divisor);
  reduction.reciprocal = 1 / reduction.divisor;
  return reduction;
}

// For `count` elements, and a result of `type`.
inline reduce::Reduction reduction_of(const Statistic& statistic, int64_t count,
                                      at::ScalarType type) {
  using reduce::Fold;
  reduce::Reduction reduction{.is_precise = type == at::kDouble, .order = statistic.order};
  if (statistic.is_linear()) {
    return averaged(reduction, statistic.kind == Statistic::kMean ? count : 1);
  }
  reduction.fold = statistic.order == 2          ? Fold::kSquares
                   : statistic.order == 1        ? Fold::kMagnitudes
                   : statistic.order == INFINITY ? Fold::kLargest
                                                 : Fold::kPowers;
  reduction.takes_root = statistic.kind == Statistic::kNorm && statistic.order == 2;
  return averaged(reduction, statistic.kind == Statistic::kL2Loss ? 2 : 1);
}

// The gradient of an L2 loss or of a finite norm, given the result as y.
inline reduce::Formula slope_of(const Statistic& statistic) {
  using enum reduce::Formula;
  if (statistic.kind == Statistic::kL2Loss) return kProduct;
  if (statistic.order == 2) return kUnit;
  return statistic.order == 1 ? kSign : kPower;
}

inline reduce::Result result_of(const at::Tensor& tensor) {
  return {tensor.mutable_data_ptr(), args::dtype_of(tensor)};
}

// The tensor's axes from the fastest to the slowest. Broadcast ones come last.
inline AxisOrder memory_order(const at::Tensor& tensor) {
  const at::IntArrayRef strides = tensor.strides();
  AxisOrder order(strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (tensor.is_contiguous()) return order;
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return static_cast<uint64_t>(strides[a] - 1) < static_cast<uint64_t>(strides[b] - 1);
  });
  return order;
}

// `result` is contiguous. Gives nothing if the input has too many axes that do not merge.
inline std::optional<reduce::AxisProblem> axis_problem(const reduce::Reduction& reduction,
                                                       const at::Tensor& input,
                                                       const AxisFlags& reduced,
                                                       const at::Tensor& result) {
  const at::IntArrayRef sizes = input.sizes(), strides = input.strides();
  AxisOrder result_strides(sizes.size());
  for (int64_t axis = std::ssize(sizes) - 1, stride = 1; axis >= 0; --axis) {
    result_strides[axis] = stride;
    if (!reduced[axis]) stride *= sizes[axis];
  }
  reduce::AxisProblem problem{reduction, input.const_data_ptr(), args::dtype_of(input), {}, {},
                              {},        result_of(result)};
  for (const int64_t axis : memory_order(input)) {
    Axes& axes = reduced[axis] ? problem.reduced : problem.kept;
    axes.push({sizes[axis], strides[axis]});
    if (axes.rank() == Axes::kCapacity) return {};
    if (!reduced[axis] && !problem.placed.try_push({sizes[axis], result_strides[axis]})) return {};
  }
  return problem;
}

// The tensor broadcast to `sizes`, over a flat index whose axes are in `order`, the fastest first.
// An undefined tensor is all ones. Gives nothing if it has too many axes that do not merge.
inline std::optional<reduce::Operand> operand_of(const at::Tensor& tensor, at::IntArrayRef sizes,
                                                 const AxisOrder& order) {
  if (!tensor.defined()) return reduce::Operand{};
  reduce::Operand operand{tensor.const_data_ptr(), args::dtype_of(tensor), {}};
  for (const int64_t axis : order) {
    const int64_t own = axis - (std::ssize(sizes) - tensor.dim());
    const int64_t stride = own < 0 || tensor.size(own) == 1 ? 0 : tensor.stride(own);
    if (!operand.axes.try_push({sizes[axis], stride})) return {};
  }
  return operand;
}

inline reduce::Operand number_of(const at::Tensor& tensor) { return *operand_of(tensor, {}, {}); }

}  // namespace seqfuse::drivers
