// Barriers for part of a block, and those that count several arrivals. ptx_cluster.cuh has the
// rest.
#pragma once

#include "cuda/common/ptx_cluster.cuh"

namespace seqfuse::cuda {

// Among `threads` threads, in whole warps. Barrier 0 is that of __syncthreads.
__device__ inline void sync_some(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, for warps that wait at different places in the code.
__device__ inline void sync_roles(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts for sync_some without waiting.
__device__ inline void signal_some(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A phase ends after so many calls of expect_bytes, once their bytes have arrived.
__device__ inline void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile(
      "mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
      "r"(arrivals)
      : "memory");
}

// Counts as an expect_bytes of none, on a barrier of any block of the cluster.
__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void store_counted(uint32_t to, uint2 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2,%3}, [%1];" ::
          "r"(to),
      "r"(barrier), "r"(value.x), "r"(value.y)
      : "memory");
}

__device__ inline void store_counted(uint32_t to, uint32_t value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
      "r"(barrier), "r"(value)
      : "memory");
}

}  // namespace seqfuse::cuda
