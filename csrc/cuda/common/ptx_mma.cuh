// Tensor-core products: of float16 from sm_75 on, and of other types from sm_80 on.
#pragma once

#include <cstdint>

#include "cuda/common/dtype.cuh"

namespace seqfuse::cuda {

// Two values rounded to T, `low` in the low half.
template <class T>
__device__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

// mma_16x8x16 with a depth of 8: a0 and a1 are as its a[0] and a[1].
template <class T>
__device__ void mma_16x8x8([[maybe_unused]] float (&d)[4], [[maybe_unused]] uint32_t a0,
                           [[maybe_unused]] uint32_t a1, [[maybe_unused]] uint32_t b) {
#define SEQFUSE_MMA(type)                                            \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type \
               ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"   \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])      \
               : "r"(a0), "r"(a1), "r"(b))
  if constexpr (std::is_same_v<T, __half>) {
    SEQFUSE_MMA("f16");
  } else {
#if __CUDA_ARCH__ >= 800
    SEQFUSE_MMA("bf16");
#endif
  }
#undef SEQFUSE_MMA
}

// d (16 x 8) += a (16 x 16) * b (16 x 8), by a whole warp. With r = lane / 4 and q = lane % 4:
//   a[i] is row r + 8 * (i % 2), columns 2q + 8 * (i / 2) and the next;
//   b0 is column r, rows 2q and the next; b1 is 8 rows further;
//   d[i] is row r + 8 * (i / 2), column 2q + i % 2.
template <class T>
__device__ void mma_16x8x16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define SEQFUSE_MMA(type)                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type   \
               ".f32"                                                   \
               " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    SEQFUSE_MMA("f16");
  } else {
    SEQFUSE_MMA("bf16");
  }
#undef SEQFUSE_MMA
#else
  mma_16x8x8<T>(d, a[0], a[1], b0);
  mma_16x8x8<T>(d, a[2], a[3], b1);
#endif
}

// Rounded to the nearest.
__device__ inline uint32_t to_tf32(float value) {
  uint32_t bits = __float_as_uint(value);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// a[i] is row r + 8 * (i % 2), column q + 4 * (i / 2); b0 is column r, row q; b1 is 4 rows further.
__device__ inline void mma_16x8x8_tf32([[maybe_unused]] float (&d)[4],
                                       [[maybe_unused]] const uint32_t (&a)[4],
                                       [[maybe_unused]] uint32_t b0, [[maybe_unused]] uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Four 8 x 8 matrices of 16-bit elements from shared memory, by a whole warp. Lane 8 i + r points
// at row r of matrix i, 16 aligned bytes. words[i] gets row lane / 4, columns 2 * (lane % 4) and
// the next, of that matrix or of its transpose.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&words)[4], const void* row) {
  const auto address = uint32_t(__cvta_generic_to_shared(row));
#define SEQFUSE_LDMATRIX(how)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])       \
               : "r"(address)                                                         \
               : "memory")
  if constexpr (kTransposed) {
    SEQFUSE_LDMATRIX(".trans");
  } else {
    SEQFUSE_LDMATRIX("");
  }
#undef SEQFUSE_LDMATRIX
}

}  // namespace seqfuse::cuda
