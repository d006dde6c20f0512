// Copies from global to shared memory that hold no register while in flight, from sm_80 on.
#pragma once

#include <cstdint>

namespace seqfuse::cuda {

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

}  // namespace seqfuse::cuda
