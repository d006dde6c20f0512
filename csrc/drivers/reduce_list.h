// One reduction of a list of tensors, its gradients, and clipping, on any backend. All dense
// tensors go to the backend together, and those with gaps one by one.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "drivers/reduce_tensor.h"

namespace seqfuse::drivers {

using Segments = std::vector<reduce::Segment>;

inline reduce::Segment segment_of(const at::Tensor& input, const at::Tensor& output = {}) {
  return {input.const_data_ptr(), output.defined() ? output.mutable_data_ptr() : nullptr,
          input.numel(), args::dtype_of(input)};
}

// As empty_like for each small, dense tensor, but cut from one allocation a dtype: one each would
// cost more than all else that is done to them. Other entries are undefined.
inline std::vector<at::Tensor> pack_small(at::TensorList tensors) {
  constexpr int64_t kMostElements = 1 << 16, kAlignment = 32;
  const auto room = [](const at::Tensor& tensor) {
    const bool is_packed = tensor.numel() <= kMostElements && tensor.is_non_overlapping_and_dense();
    return is_packed ? round_up(tensor.numel(), kAlignment) : 0;
  };
  std::array<std::pair<at::Tensor, int64_t>, 4> pools;  // by dtype: memory, and the room left in it
  for (const at::Tensor& tensor : tensors)
    pools[int(args::dtype_of(tensor))].second += room(tensor);
  std::vector<at::Tensor> parts(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (room(tensor) == 0) continue;
    auto& [memory, left] = pools[int(args::dtype_of(tensor))];
    if (!memory.defined()) memory = at::empty({left}, tensor.options());
    parts[i] = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(memory.storage()),
                                                        memory.key_set(), memory.dtype());
    parts[i].unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                          memory.numel() - left);
    left -= room(tensor);
  }
  return parts;
}

// Fills the scalar `result`, and the float64 `unrounded` if it is defined.
inline void reduce_tensors(const ReduceBackend& backend, const reduce::Reduction& how,
                           at::TensorList inputs, const at::Tensor& result,
                           const at::Tensor& unrounded = {}) {
  Segments list;
  list.reserve(inputs.size());
  std::vector<at::Tensor> apart;
  for (const at::Tensor& input : inputs) {
    if (input.numel() == 0) continue;
    input.is_non_overlapping_and_dense() ? list.push_back(segment_of(input))
                                         : apart.push_back(input);
  }
  if (apart.empty()) {
    reduce::Result where = result_of(result);
    if (unrounded.defined()) where.unrounded = unrounded.mutable_data_ptr<double>();
    if (!list.empty()) return backend.reduce_list(list, how, where);
    result.zero_();
    if (unrounded.defined()) unrounded.zero_();
    return;
  }
  const int64_t count = std::ssize(apart) + (list.empty() ? 0 : 1);
  const at::Tensor parts = at::empty({count}, result.options().dtype(at::kDouble));
  for (int64_t i = 0; i < std::ssize(apart); ++i) {
    reduce_axes(backend, how, apart[i], all_axes(apart[i]), parts[i]);
  }
  if (!list.empty()) backend.reduce_list(list, how, result_of(parts[-1]));
  join_parts(backend, how, parts, result);
  if (unrounded.defined()) join_parts(backend, how, parts, unrounded);
}

// Each input in turn is the x of `shared`, whose y and g are single numbers. `outputs` are as
// empty_like(inputs) gives them.
inline void map_tensors(const ReduceBackend& backend, const Terms& shared, at::TensorList inputs,
                        at::TensorList outputs) {
  const auto is_wide = [](const at::Tensor& t) {
    return t.defined() && t.scalar_type() == at::kDouble;
  };
  const bool has_wide_numbers = is_wide(shared.y) || is_wide(shared.g);
  Segments list;
  list.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].numel() == 0) continue;
    if (has_wide_numbers && !is_wide(inputs[i])) {
      // They may lie beyond float32, in which the list's kernel would compute.
      map(backend, {shared.formula, inputs[i], shared.y, shared.g, shared.order}, outputs[i]);
      continue;
    }
    const bool is_dense = inputs[i].is_non_overlapping_and_dense();
    list.push_back(segment_of(is_dense ? inputs[i] : outputs[i].copy_(inputs[i]), outputs[i]));
  }
  if (list.empty()) return;
  backend.map_list(list, {shared.formula, shared.order, number_of(shared.y), number_of(shared.g)});
}

// As differentiate_axes, where `grad` and `norm` are single numbers.
inline void differentiate_list(const ReduceBackend& backend, const Statistic& statistic,
                               const at::Tensor& grad, at::TensorList inputs,
                               const at::Tensor& norm, at::TensorList gradients) {
  using enum reduce::Formula;
  if (statistic.order == 0) {
    for (const at::Tensor& gradient : gradients) gradient.zero_();
  } else if (statistic.is_extreme()) {
    const at::Tensor ties = at::empty({}, norm.options());
    map_tensors(backend, {kTie, {}, norm}, inputs, gradients);
    reduce_tensors(backend, kCountTies, gradients, ties);
    map_tensors(backend, {kUnit, {}, ties, grad}, gradients, gradients);
  } else {
    map_tensors(backend, {slope_of(statistic), {}, norm, grad, statistic.order}, inputs, gradients);
  }
}

inline void clip_tensors(const ReduceBackend& backend, at::TensorList grads, const at::Tensor& norm,
                         double max_norm) {
  const reduce::ListMap map{reduce::Formula::kProduct, 2, number_of(norm), {}, true, max_norm};
  Segments list;
  list.reserve(grads.size());
  for (const at::Tensor& grad : grads) {
    grad.unsafeGetTensorImpl()->bump_version();
    if (grad.is_non_overlapping_and_dense()) {
      if (grad.numel() > 0) list.push_back(segment_of(grad, grad));
      continue;
    }
    at::assert_no_internal_overlap(grad);
    for (const Slice& slice : slices_of(grad, all_axes(grad))) {
      const at::Tensor part = slice.of(grad), dense = part.clone();
      const reduce::Segment copy = segment_of(dense, dense);
      backend.map_list({&copy, 1}, map);
      part.copy_(dense);
    }
  }
  // Gradients that share memory are scaled one after the other, as stock PyTorch scales them.
  std::ranges::sort(list, {}, &reduce::Segment::input);
  size_t apart = 0;
  const void* end = nullptr;
  for (const reduce::Segment segment : list) {
    if (std::less<>{}(segment.input, end)) {
      backend.map_list({&segment, 1}, map);
    } else {
      end = static_cast<const char*>(segment.input) + segment.count * size_of(segment.dtype);
      list[apart++] = segment;
    }
  }
  if (apart > 0) backend.map_list({list.data(), apart}, map);
}

}  // namespace seqfuse::drivers
