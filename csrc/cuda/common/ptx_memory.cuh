// Global memory accesses that CUDA C++ cannot spell.
#pragma once

#include <cstdint>

namespace seqfuse::cuda {

__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A relaxed atomic load of all 16 bytes at once, which a vector load does not promise to be.
__device__ inline uint4 load_atomic(const uint4* global) {
  uint4 value;
  asm volatile(
      "{.reg .b128 all; .reg .b64 low, high; ld.relaxed.gpu.global.b128 all, [%4];"
      " mov.b128 {low, high}, all; mov.b64 {%0,%1}, low; mov.b64 {%2,%3}, high;}"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(global)
      : "memory");
  return value;
}

__device__ inline void store_atomic(uint4* global, uint4 value) {
  asm volatile(
      "{.reg .b128 all; .reg .b64 low, high; mov.b64 low, {%1,%2}; mov.b64 high, {%3,%4};"
      " mov.b128 all, {low, high}; st.relaxed.gpu.global.b128 [%0], all;}" ::"l"(global),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

}  // namespace seqfuse::cuda
