// A load for dense data, which has the L2 cache fetch the whole lines around it.
#pragma once

#include <cstdint>

#if __CUDA_ARCH__ >= 800
#define SEQFUSE_LINES ".L2::256B"
#else
#define SEQFUSE_LINES ".L2::128B"
#endif

// Operand `wanted` is the predicate.
#define SEQFUSE_LOAD_LINES(wanted, rest, ...)                                                  \
  if constexpr (kOnce) {                                                                       \
    asm("{.reg .pred p; setp.ne.b32 p, " wanted                                                \
        ", 0; @p ld.global.nc.L1::no_allocate" SEQFUSE_LINES rest ";}"                         \
        : __VA_ARGS__                                                                          \
        : "r"(is_wanted), "l"(from));                                                          \
  } else {                                                                                     \
    asm("{.reg .pred p; setp.ne.b32 p, " wanted ", 0; @p ld.global.nc" SEQFUSE_LINES rest ";}" \
        : __VA_ARGS__                                                                          \
        : "r"(is_wanted), "l"(from));                                                          \
  }

namespace seqfuse::cuda {

// As load_if, for 2 to 16 bytes. With `kOnce`, L1 does not keep the data.
template <int kBytes, bool kOnce>
__device__ void load_with_lines_if(unsigned is_wanted, uint32_t* words, const void* from) {
  if constexpr (kBytes == 2) {
    SEQFUSE_LOAD_LINES("%1", ".u16 %0, [%2]", "+r"(words[0]))
  } else if constexpr (kBytes == 4) {
    SEQFUSE_LOAD_LINES("%1", ".b32 %0, [%2]", "+r"(words[0]))
  } else if constexpr (kBytes == 8) {
    SEQFUSE_LOAD_LINES("%2", ".v2.b32 {%0,%1}, [%3]", "+r"(words[0]), "+r"(words[1]))
  } else {
    static_assert(kBytes == 16);
    SEQFUSE_LOAD_LINES("%4", ".v4.b32 {%0,%1,%2,%3}, [%5]", "+r"(words[0]), "+r"(words[1]),
                       "+r"(words[2]), "+r"(words[3]))
  }
}

}  // namespace seqfuse::cuda

#undef SEQFUSE_LOAD_LINES
#undef SEQFUSE_LINES
