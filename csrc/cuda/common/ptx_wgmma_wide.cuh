// Warpgroup products whose width is chosen at run time. They need sm_90a.
#pragma once

#include "cuda/common/ptx_wgmma.cuh"

namespace seqfuse::cuda {

// As describe_swizzled. A transposed operand's terms run down the columns, in boxes of 64 by 64.
template <bool kTransposed>
__device__ Descriptor describe_operand(uint32_t address) {
  return describe_swizzled(address) + (kTransposed ? ((8192 >> 4) - 1) << 16 : 0);
}

#define SEQFUSE_WIDE_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SEQFUSE_WIDE_32 SEQFUSE_WIDE_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SEQFUSE_WIDE_48 SEQFUSE_WIDE_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SEQFUSE_WIDE_64 SEQFUSE_WIDE_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SEQFUSE_WIDE_80 SEQFUSE_WIDE_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SEQFUSE_WIDE_96 SEQFUSE_WIDE_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SEQFUSE_WIDE_112 SEQFUSE_WIDE_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SEQFUSE_WIDE_128 SEQFUSE_WIDE_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SEQFUSE_WIDE_144 SEQFUSE_WIDE_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SEQFUSE_WIDE_160 SEQFUSE_WIDE_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SEQFUSE_WIDE_176 SEQFUSE_WIDE_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SEQFUSE_WIDE_192 SEQFUSE_WIDE_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SEQFUSE_WIDE_208 SEQFUSE_WIDE_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SEQFUSE_WIDE_224 SEQFUSE_WIDE_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SEQFUSE_WIDE_240 SEQFUSE_WIDE_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SEQFUSE_WIDE_256 SEQFUSE_WIDE_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SEQFUSE_SUMS_64(i) \
  SEQFUSE_SUMS_16(i), SEQFUSE_SUMS_16(i + 16), SEQFUSE_SUMS_16(i + 32), SEQFUSE_SUMS_16(i + 48)
#define SEQFUSE_WIDE_WGMMA(n, type)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                 \
               " {" SEQFUSE_WIDE_##n "}, %128, %129, 1, 1, 1, %130, %131;"                     \
               : SEQFUSE_SUMS_64(0), SEQFUSE_SUMS_64(64)                                       \
               : "l"(a + k * (kTransposedA ? 128 : 2)), "l"(b + k * (kTransposedB ? 128 : 2)), \
                 "n"(int(kTransposedA)), "n"(int(kTransposedB)))
#define SEQFUSE_WIDTH(n)                                         \
  case n / 16:                                                   \
    loop([&](uint32_t at_a, uint32_t at_b) {                     \
      const Descriptor a = describe_operand<kTransposedA>(at_a), \
                       b = describe_operand<kTransposedB>(at_b); \
      begin_products();                                          \
      _Pragma("unroll") for (int k = 0; k < 4; ++k) {            \
        if constexpr (std::is_same_v<T, __half>) {               \
          SEQFUSE_WIDE_WGMMA(n, "f16");                          \
        } else {                                                 \
          SEQFUSE_WIDE_WGMMA(n, "bf16");                         \
        }                                                        \
      }                                                          \
      commit_products();                                         \
    });                                                          \
    break;

// Calls `loop(start)`. `start(a, b)` commits d (64 x width) += a (64 x 64) * b (64 x width), for a
// width of up to 256 that it rounds up to a multiple of 16. Of a warp's 16 rows, d[i] is row
// lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2. `a` and `b` are
// addresses in shared memory.
template <class T, bool kTransposedA, bool kTransposedB, class Loop>
__device__ __forceinline__ void with_wide_product(float (&d)[128], int width, const Loop& loop) {
  switch ((width + 15) / 16) {
    SEQFUSE_WIDTH(16)
    SEQFUSE_WIDTH(32)
    SEQFUSE_WIDTH(48)
    SEQFUSE_WIDTH(64)
    SEQFUSE_WIDTH(80)
    SEQFUSE_WIDTH(96)
    SEQFUSE_WIDTH(112)
    SEQFUSE_WIDTH(128)
    SEQFUSE_WIDTH(144)
    SEQFUSE_WIDTH(160)
    SEQFUSE_WIDTH(176)
    SEQFUSE_WIDTH(192)
    SEQFUSE_WIDTH(208)
    SEQFUSE_WIDTH(224)
    SEQFUSE_WIDTH(240)
    SEQFUSE_WIDTH(256)
    default:
      __builtin_unreachable();
  }
}

// The inverse of load_matrices.
__device__ inline void store_matrices(uint32_t row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace seqfuse::cuda
