#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"

namespace seqfuse::cuda {

// Calls `body.operator()<T>()` with the device type of `dtype`.
template <class Body>
decltype(auto) with_dtype(Dtype dtype, Body&& body) {
  return visit_dtype<__half, __nv_bfloat16>(dtype, body);
}

// N elements that move in one load or store, or in several of 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// For cold paths, where a branch on the dtype is cheaper than one more instantiation.
template <class Real>
__device__ Real load_as(const void* base, Dtype dtype, int64_t at) {
  if (dtype == Dtype::kFloat16) return float(static_cast<const __half*>(base)[at]);
  if (dtype == Dtype::kBFloat16) return float(static_cast<const __nv_bfloat16*>(base)[at]);
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(base)[at];
  return Real(static_cast<const double*>(base)[at]);
}

template <class Real>
__device__ void store_as(void* base, Dtype dtype, int64_t at, Real value) {
  if (dtype == Dtype::kFloat16) {
    static_cast<__half*>(base)[at] = __half(value);
  } else if (dtype == Dtype::kBFloat16) {
    static_cast<__nv_bfloat16*>(base)[at] = __nv_bfloat16(value);
  } else if (dtype == Dtype::kFloat32) {
    static_cast<float*>(base)[at] = float(value);
  } else {
    static_cast<double*>(base)[at] = value;
  }
}

}  // namespace seqfuse::cuda
