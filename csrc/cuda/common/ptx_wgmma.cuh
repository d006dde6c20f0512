// Asynchronous products by a warpgroup of four warps. Call them only under
// __CUDA_ARCH_FEAT_SM90_ALL, and launch such kernels only if DeviceLimits::has_wgmma.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/common/dtype.cuh"

namespace seqfuse::cuda {

// An operand in shared memory, with each row's terms side by side. Adding n moves it by 16 n bytes.
using Descriptor = uint64_t;

// In blocks of 8 rows by 16 bytes, which are 128 bytes apart along the rows.
__device__ inline Descriptor describe_blocks(uint32_t address, uint32_t bytes_to_next_terms) {
  return (address & 0x3ffff) >> 4 | (bytes_to_next_terms >> 4) << 16 | uint64_t(128 >> 4) << 32;
}

// In rows of 128 bytes, as a tensor map with that swizzle lays them out.
__device__ inline Descriptor describe_swizzled(uint32_t address) {
  return (address & 0x3ffff) >> 4 | 1 << 16 | uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
}

// By a whole warpgroup, in one branch of an if that has the rest of the kernel.
template <int kCount>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// After other instructions have written the registers that products use.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the latest kPending.
template <int kPending = 0>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across begin_products or await_products.
template <class Sums, int kCount>
__device__ __forceinline__ void pin(Sums (&sums)[kCount]) {
#pragma unroll
  for (Sums& sum : sums) {
    if constexpr (std::is_array_v<Sums>) {
      pin(sum);
    } else {
      asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

// Runs the products that `start` begins and commits, to their end. If a branch can skip them all,
// ptxas makes each wait for the one before.
template <class Sums, class Start>
__device__ __forceinline__ void with_products(Sums& sums, const Start& start) {
  pin(sums);
  start();
  await_products();
  pin(sums);
}

#define SEQFUSE_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SEQFUSE_SUMS_8(i) SEQFUSE_SUMS_4(i), SEQFUSE_SUMS_4(i + 4)
#define SEQFUSE_SUMS_12(i) SEQFUSE_SUMS_8(i), SEQFUSE_SUMS_4(i + 8)
#define SEQFUSE_SUMS_16(i) SEQFUSE_SUMS_8(i), SEQFUSE_SUMS_8(i + 8)
#define SEQFUSE_NAMES_4 "%0,%1,%2,%3"
#define SEQFUSE_NAMES_8 SEQFUSE_NAMES_4 ",%4,%5,%6,%7"
#define SEQFUSE_NAMES_12 SEQFUSE_NAMES_8 ",%8,%9,%10,%11"
#define SEQFUSE_NAMES_16 SEQFUSE_NAMES_12 ",%12,%13,%14,%15"
#define SEQFUSE_WGMMA_OF(types, n, sums, operands, layouts, ...)                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" SEQFUSE_NAMES_##sums \
               "}, " operands ", 1, 1, 1" layouts ";"                                 \
               : SEQFUSE_SUMS_##sums(0)                                               \
               : __VA_ARGS__)
#define SEQFUSE_WGMMA(n, sums, operands, layouts, ...)                              \
  if constexpr (kSums == sums && std::is_same_v<T, __half>)                         \
    SEQFUSE_WGMMA_OF("k16.f32.f16.f16", n, sums, operands, layouts, __VA_ARGS__);   \
  if constexpr (kSums == sums && std::is_same_v<T, __nv_bfloat16>)                  \
    SEQFUSE_WGMMA_OF("k16.f32.bf16.bf16", n, sums, operands, layouts, __VA_ARGS__); \
  if constexpr (kSums == sums && std::is_same_v<T, float>)                          \
  SEQFUSE_WGMMA_OF("k8.f32.tf32.tf32", n, sums, operands, "", __VA_ARGS__)

// d (64 x 2 kSums) += a (64 rows) * b (2 kSums rows) transposed, over 32 bytes of terms; float32 is
// cut to TF32. Warp w has rows 16 w and on, in mma_16x8x16's layout for each 8 columns.
template <class T, int kSums>
__device__ __forceinline__ void wgmma(float (&d)[kSums], const uint4& a, Descriptor b) {
  static_assert(kSums % 4 == 0 && kSums <= 16);
#define SEQFUSE_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
  SEQFUSE_WGMMA(8, 4, "{%4,%5,%6,%7}, %8", ", 0", SEQFUSE_OPERANDS);
  SEQFUSE_WGMMA(16, 8, "{%8,%9,%10,%11}, %12", ", 0", SEQFUSE_OPERANDS);
  SEQFUSE_WGMMA(24, 12, "{%12,%13,%14,%15}, %16", ", 0", SEQFUSE_OPERANDS);
  SEQFUSE_WGMMA(32, 16, "{%16,%17,%18,%19}, %20", ", 0", SEQFUSE_OPERANDS);
#undef SEQFUSE_OPERANDS
}

template <class T, int kSums>
__device__ __forceinline__ void wgmma(float (&d)[kSums], Descriptor a, Descriptor b) {
  static_assert(kSums % 4 == 0 && kSums <= 16);
  SEQFUSE_WGMMA(8, 4, "%4, %5", ", 0, 0", "l"(a), "l"(b));
  SEQFUSE_WGMMA(16, 8, "%8, %9", ", 0, 0", "l"(a), "l"(b));
  SEQFUSE_WGMMA(24, 12, "%12, %13", ", 0, 0", "l"(a), "l"(b));
  SEQFUSE_WGMMA(32, 16, "%16, %17", ", 0, 0", "l"(a), "l"(b));
}

}  // namespace seqfuse::cuda
