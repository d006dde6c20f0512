// What the engine's kernel headers take from the standard library, from CUDA's headers and from
// host-only ones. NVRTC gets this file in the place of them all, so that it needs no toolkit.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
using cudaStream_t = struct CUstream_st*;
constexpr int64_t INT64_MAX = ~0ul >> 1;

namespace std {

enum class byte : unsigned char {};

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <bool kFirst, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using conditional_t = typename conditional<kFirst, A, B>::type;

template <class T>
struct span {};

}  // namespace std

#define SEQFUSE_16_BITS(One, Two, pack, type, widen)                                   \
  struct One {                                                                         \
    uint16_t bits;                                                                     \
    One() = default;                                                                   \
    One(float value) { asm("cvt.rn." type ".f32 %0, %1;" : "=h"(bits) : "f"(value)); } \
    operator float() const {                                                           \
      float value;                                                                     \
      asm(widen : "=f"(value) : "h"(bits));                                            \
      return value;                                                                    \
    }                                                                                  \
  };                                                                                   \
  struct alignas(4) Two {                                                              \
    uint32_t bits;                                                                     \
  };                                                                                   \
  inline Two pack(float low, float high) {                                             \
    Two pair;                                                                          \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(high), "f"(low));  \
    return pair;                                                                       \
  }
SEQFUSE_16_BITS(__half, __half2, __floats2half2_rn, "f16", "cvt.f32.f16 %0, %1;")
SEQFUSE_16_BITS(__nv_bfloat16, __nv_bfloat162, __floats2bfloat162_rn, "bf16",
                "mov.b32 %0, {0, %1};")
#undef SEQFUSE_16_BITS

inline float2 __half22float2(__half2 pair) {
  __half low, high;
  low.bits = uint16_t(pair.bits);
  high.bits = uint16_t(pair.bits >> 16);
  return {low, high};
}

namespace seqfuse::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

}  // namespace seqfuse::cuda
