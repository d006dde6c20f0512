// The kernels of seqfuse::clip_grad_norm_, which runs its two halves on each of the gradients'
// devices.
#pragma once

#include <ATen/ops/zeros.h>
#include <seqfuse/reduce.h>

#include "ops/reduce.h"

namespace seqfuse::ops {

// The gradients that have elements, by device.
inline std::vector<std::vector<at::Tensor>> group_by_device(at::TensorList grads) {
  std::vector<std::vector<at::Tensor>> groups;
  for (const at::Tensor& grad : grads) {
    if (grad.numel() == 0) continue;
    const auto group = std::ranges::find(groups, grad.device(),
                                         [](const auto& members) { return members[0].device(); });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(grad);
  }
  return groups;
}

inline at::Tensor allocate_norm(at::TensorList grads, double /*max_norm*/, double norm_type,
                                bool /*error_if_nonfinite*/) {
  const at::ScalarType type = args::check_list(args::check_norm(args::kClipGradNorm, norm_type),
                                               grads, /*on_one_device=*/false);
  return at::zeros({}, grads[0].options().dtype(type));
}

inline at::Tensor clip_in_parts(at::TensorList grads, double max_norm, double norm_type,
                                bool error_if_nonfinite) {
  const ReduceOperators& operators = reductions();
  at::Tensor result = allocate_norm(grads, max_norm, norm_type, error_if_nonfinite);
  const auto groups = group_by_device(grads);
  if (groups.empty()) return result;
  std::vector<at::Tensor> parts;
  const auto add_part = [&](at::TensorList part) {
    parts.push_back(std::get<1>(operators.total_norm.call(part, norm_type)).to(result.device()));
  };
  // PyTorch takes the norm of the tensors' norms. Only for order 0 is that another number.
  if (norm_type == 0) {
    for (const at::Tensor& grad : grads) add_part(grad);
  } else {
    for (const auto& group : groups) add_part(group);
  }
  const at::Tensor norm = vector_norm(parts, norm_type);
  for (const auto& group : groups) {
    operators.clip.call(group, norm.to(group[0].device()), max_norm, error_if_nonfinite);
  }
  return result.copy_(norm);
}

inline at::Tensor clip_gradients(at::TensorList grads, double max_norm, double norm_type,
                                 bool error_if_nonfinite) {
  if (norm_type == 0 || std::ranges::any_of(grads, [&](const at::Tensor& grad) {
        return !grad.defined() || grad.layout() != at::kStrided ||
               grad.device() != grads[0].device();
      })) {
    return clip_in_parts(grads, max_norm, norm_type, error_if_nonfinite);
  }
  auto [result, norm] = reductions().total_norm.call(grads, norm_type);
  reductions().clip.call(grads, norm, max_norm, error_if_nonfinite);
  return std::move(result);
}

}  // namespace seqfuse::ops
