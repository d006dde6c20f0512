// Reductions of one tensor along axes, and their gradients, on any backend.
#pragma once

#include <ATen/ops/empty_like.h>

#include "drivers/reduce_slices.h"

namespace seqfuse::drivers {

// Fills the contiguous `result`.
inline void reduce_axes(const ReduceBackend& backend, const reduce::Reduction& how,
                        const at::Tensor& input, const AxisFlags& reduced,
                        const at::Tensor& result) {
  if (const auto problem = axis_problem(how, input, reduced, result)) {
    return backend.reduce_axes(*problem);
  }
  AxisOrder kept_first;
  for (const bool flag : {false, true}) {
    for (int64_t axis = 0; axis < input.dim(); ++axis) {
      if (reduced[axis] == flag) kept_first.push_back(axis);
    }
  }
  const auto reduce_copy = [&](const Slice& slice, const at::Tensor& part) {
    const at::Tensor matrix = slice.of(input).permute(kept_first).reshape({part.numel(), -1});
    reduce_axes(backend, how, matrix, {false, true}, part);
  };
  reduce_in_slices(backend, how, input, reduced, result, reduce_copy);
}

// The arguments of a formula, as in MapProblem. An undefined tensor is all ones.
struct Terms {
  reduce::Formula formula;
  at::Tensor x, y = {}, g = {};
  double order = 2, scale = 1;

  // With `change(tensor)` in place of each tensor that is defined.
  template <class Change>
  Terms with(const Change& change) const {
    const auto changed = [&](const at::Tensor& t) { return t.defined() ? change(t) : t; };
    return {formula, changed(x), changed(y), changed(g), order, scale};
  }

  // Gives nothing if a tensor has too many axes that do not merge.
  std::optional<reduce::MapProblem> problem(at::IntArrayRef sizes, const AxisOrder& axes,
                                            const at::Tensor& result) const {
    const auto a = operand_of(x, sizes, axes), b = operand_of(y, sizes, axes),
               c = operand_of(g, sizes, axes);
    if (!a || !b || !c) return {};
    return {{formula, order, scale, c10::multiply_integers(sizes), *a, *b, *c, result_of(result)}};
  }
};

// Fills the dense `result`, to whose shape the terms broadcast.
inline void map(const ReduceBackend& backend, const Terms& terms, const at::Tensor& result) {
  if (const auto problem = terms.problem(result.sizes(), memory_order(result), result)) {
    return backend.map(*problem);
  }
  for (const Slice& slice : slices_of(result, all_axes(result))) {
    const at::Tensor part = slice.of(result);
    const auto laid_out_alike = [&](const at::Tensor& tensor) {
      const at::Tensor own = slice.of(tensor);
      const bool is_readable = operand_of(own, part.sizes(), memory_order(part)).has_value();
      return is_readable ? own : at::empty_like(part, own.options()).copy_(own);
    };
    map(backend, terms.with(laid_out_alike), part);
  }
}

// `norm` is undefined for an L2 loss. The elements that tie for an infinite norm share its
// gradient: they are marked with their signs, and the marks are divided by their number.
inline void differentiate_axes(const ReduceBackend& backend, const args::AxisReduction& checked,
                               const at::Tensor& grad, const at::Tensor& input,
                               const at::Tensor& norm, const at::Tensor& gradient) {
  const Statistic& statistic = checked.statistic;
  const args::SymSizes sizes =
      args::reduced_sizes(input.sym_sizes(), checked.reduced, /*keepdim=*/true);
  const at::Tensor g = grad.view_symint(sizes);
  const at::Tensor y =
      norm.defined() && statistic.order != 1 ? norm.view_symint(sizes) : at::Tensor();
  if (statistic.order == 0) {
    gradient.zero_();
  } else if (statistic.is_extreme()) {
    const at::Tensor ties = at::empty_symint(sizes, norm.options());
    map(backend, {reduce::Formula::kTie, input, y}, gradient);
    reduce_axes(backend, kCountTies, gradient, checked.reduced, ties);
    map(backend, {reduce::Formula::kUnit, gradient, ties, g}, gradient);
  } else {
    map(backend, {slope_of(statistic), input, y, g, statistic.order}, gradient);
  }
}

}  // namespace seqfuse::drivers
