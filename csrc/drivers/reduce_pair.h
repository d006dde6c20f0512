// The squared error of two tensors that broadcast, and its gradients, on any backend. Nothing here
// is empty.
#pragma once

#include "drivers/reduce_tensor.h"

namespace seqfuse::drivers {

// (input − target)·grad·scale, with the wider of the two as x.
inline Terms pair_terms(const at::Tensor& input, const at::Tensor& target,
                        const at::Tensor& grad = {}, double scale = 1) {
  using enum reduce::Formula;
  if (target.itemsize() > input.itemsize()) return {kDifference, target, input, grad, 2, -scale};
  return {kDifference, input, target, grad, 2, scale};
}

// Reduces such terms, broadcast to `sizes`, over the axes along which the contiguous `result`
// broadcasts to them. They are not rounded to half precision before.
inline void reduce_differences(const ReduceBackend& backend, reduce::Reduction how, Terms terms,
                               at::IntArrayRef sizes, const at::Tensor& result) {
  const at::ScalarType real = args::accumulator_type(terms.x.scalar_type());
  if (terms.g.defined() && terms.g.scalar_type() == at::kDouble) terms.g = terms.g.to(real);
  how.is_precise = result.scalar_type() == at::kDouble;
  // The layout of the larger decides the order of work.
  const at::Tensor& larger = terms.x.numel() >= terms.y.numel() ? terms.x : terms.y;
  const at::Tensor leader = larger.sizes() == sizes ? larger : larger.expand(sizes);
  AxisFlags reduced = all_axes(leader);
  for (int64_t back = 1; back <= result.dim(); ++back) {
    reduced[leader.dim() - back] = result.size(-back) == 1;
  }
  AxisOrder order = memory_order(leader);
  if (result.dim() > 0)
    std::ranges::stable_partition(order, [&](int64_t axis) { return reduced[axis]; });
  const auto layout = axis_problem(how, leader, reduced, result);
  const auto problem = terms.problem(sizes, order, result);
  if (layout && problem && backend.reduce_differences(*problem, *layout)) return;

  const auto reduce_slice = [&](const Slice& slice, const at::Tensor& part) {
    const at::Tensor values = at::empty_like(slice.of(leader), result.options().dtype(real));
    map(backend, terms.with([&](const at::Tensor& t) { return slice.of(t); }), values);
    reduce_axes(backend, how, values, reduced, part);
  };
  reduce_in_slices(backend, how, leader, reduced, result, reduce_slice);
}

}  // namespace seqfuse::drivers
