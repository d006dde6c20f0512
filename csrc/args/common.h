// Checks and conversions that every family needs. A message names the op, the argument, what it
// got and what it needs.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/dtype.h"

namespace seqfuse::args {

inline bool is_given(const std::optional<at::Tensor>& tensor) {
  return tensor.has_value() && tensor->defined();
}

inline bool is_supported(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

// For a type that passed check_floating.
inline Dtype dtype_of(at::ScalarType type) {
  if (type == at::kHalf) return Dtype::kFloat16;
  if (type == at::kBFloat16) return Dtype::kBFloat16;
  return type == at::kFloat ? Dtype::kFloat32 : Dtype::kFloat64;
}

inline Dtype dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

inline at::ScalarType accumulator_type(at::ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

inline void check_floating(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(is_supported(tensor.scalar_type()), op, ": ", name, " has dtype ",
                   tensor.scalar_type(), ", but needs float16, bfloat16, float32 or float64");
}

inline void check_integral(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), op, ": ", name,
                   " has dtype ", tensor.scalar_type(), ", but needs an integer dtype");
}

inline void check_dtype(const char* op, const char* name, const at::Tensor& tensor,
                        at::ScalarType needed) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == needed, op, ": ", name, " has dtype ",
                   tensor.scalar_type(), ", but needs ", needed);
}

inline void check_device(const char* op, const char* name, const at::Tensor& tensor,
                         at::Device needed) {
  TORCH_CHECK(tensor.device() == needed, op, ": ", name, " is on ", tensor.device(),
              ", but needs to be on ", needed);
}

// For lengths and targets, which may stay on the host.
inline void check_device_or_cpu(const char* op, const char* name, const at::Tensor& tensor,
                                at::Device needed) {
  TORCH_CHECK(tensor.is_cpu() || tensor.device() == needed, op, ": ", name, " is on ",
              tensor.device(), ", but needs to be on the CPU or on ", needed);
}

inline void check_shape(const char* op, const char* name, const at::Tensor& tensor,
                        c10::SymIntArrayRef needed) {
  TORCH_CHECK(tensor.sym_sizes() == needed, op, ": ", name, " has shape ", tensor.sym_sizes(),
              ", but needs ", needed);
}

}  // namespace seqfuse::args
