// Copies by the tensor memory accelerator, from sm_90 on. One thread starts each. Addresses of 32
// bits are in shared memory's space, and a barrier counts the bytes that arrive.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace seqfuse::cuda {

// By a whole warp. True in one lane, and always the same.
__device__ inline bool is_elected() {
  int elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Between a thread's writes to shared memory and the barrier after which a copy or wgmma reads
// them.
__device__ inline void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void load_bulk(uint32_t to, const void* global, uint32_t bytes,
                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(global), "r"(bytes), "r"(barrier)
      : "memory");
}

// `to` and `barrier` are in another block of the cluster.
__device__ inline void send_bulk(uint32_t to, uint32_t from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(to),
      "r"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// The box of a map of four axes that starts at `at`. What lies outside the tensor loads as zero.
__device__ inline void load_box(uint32_t to, const CUtensorMap& map, int4 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2,%3,%4,%5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// To the same place in both blocks of a cluster of two. It needs sm_90a.
__device__ inline void load_box_for_pair(uint32_t to, const CUtensorMap& map, int4 at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// What lies outside the tensor is left out.
__device__ inline void store_box(const CUtensorMap& map, int4 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
      : "memory");
}

// Makes a group of this thread's stores since the last one.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all of this thread's groups but the latest kPending have read their shared memory.
template <int kPending = 0>
__device__ void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace seqfuse::cuda
