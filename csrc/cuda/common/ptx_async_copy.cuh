// Copies from global to shared memory that hold no register while in flight. Before sm_80 they
// are a load and a store, which wait for the data.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/common/ptx_predicated.cuh"

namespace seqfuse::cuda {

#if __CUDA_ARCH__ >= 800

constexpr bool kCopiesAreAsync = true;

// kBytes is 4, 8 or 16, and `to` an address in shared memory's space.
template <int kBytes>
__device__ void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
               : "memory");
}

// Copies kBytes if `wanted`, and otherwise fills in zeros.
template <int kBytes>
__device__ void copy_async_or_zero(bool wanted, uint32_t to, const void* from) {
  asm volatile(
      "{.reg .pred skip; setp.eq.b32 skip, %3, 0; cp.async.ca.shared.global [%0], [%1], %2, "
      "skip;}" ::"r"(to),
      "l"(from), "n"(kBytes), "r"(int(wanted))
      : "memory");
}

// Makes a group of this thread's copies since the last one.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

constexpr bool kCopiesAreAsync = false;

template <int kBytes>
__device__ void copy_async_or_zero(bool wanted, uint32_t to, const void* from) {
  using Words =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t> >;
  uint32_t words[kBytes / 4] = {};
  load_if<kBytes>(wanted, words, from);
  Words all;
  memcpy(&all, words, kBytes);
  *static_cast<Words*>(__cvta_shared_to_generic(to)) = all;
}

template <int kBytes>
__device__ void copy_async(uint32_t to, const void* from) {
  copy_async_or_zero<kBytes>(true, to, from);
}

__device__ inline void commit_copies() {}

template <int kPending>
__device__ void await_copies() {}

#endif

}  // namespace seqfuse::cuda
