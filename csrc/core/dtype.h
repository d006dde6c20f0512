#pragma once

#include <cstdint>
#include <type_traits>

namespace seqfuse {

// The element types of every op, as the layers that do not see torch name them.
enum class Dtype : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_of(Dtype dtype) {
  if (dtype == Dtype::kFloat64) return 8;
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

constexpr const char* name_of(Dtype dtype) {
  if (dtype == Dtype::kFloat16) return "float16";
  if (dtype == Dtype::kBFloat16) return "bfloat16";
  return dtype == Dtype::kFloat32 ? "float32" : "float64";
}

// The type that sums and carried state of T elements are kept in.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body.operator()<T>()` with the element type of `dtype`, given a backend's 16-bit types.
template <class Float16, class BFloat16, class Body>
constexpr decltype(auto) visit_dtype(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kFloat16) return body.template operator()<Float16>();
  if (dtype == Dtype::kBFloat16) return body.template operator()<BFloat16>();
  if (dtype == Dtype::kFloat32) return body.template operator()<float>();
  return body.template operator()<double>();
}

}  // namespace seqfuse
