// Global accesses under a predicate. Written as `if`s, they become branches that each compute their
// address from the start, at about eight instructions an access. `wanted` is any non-zero value, so
// that a mask tests in one instruction.
#pragma once

#include <cstdint>

namespace seqfuse::cuda {

// `bytes` further on, in an addition that the compiler cannot take apart.
template <class T>
__device__ T* step_by(T* pointer, int64_t bytes) {
  T* result;
  asm("add.s64 %0, %1, %2;" : "=l"(result) : "l"(pointer), "l"(bytes));
  return result;
}

// Reads kBytes aligned bytes, which no thread of the grid writes, or else leaves `words` alone.
template <int kBytes>
__device__ void load_if(unsigned wanted, uint32_t* words, const void* from) {
  if constexpr (kBytes == 1) {
    asm("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.u8 %0, [%2];}"
        : "+r"(words[0])
        : "r"(wanted), "l"(from));
  } else if constexpr (kBytes == 2) {
    asm("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.u16 %0, [%2];}"
        : "+r"(words[0])
        : "r"(wanted), "l"(from));
  } else if constexpr (kBytes == 4) {
    asm("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.b32 %0, [%2];}"
        : "+r"(words[0])
        : "r"(wanted), "l"(from));
  } else if constexpr (kBytes == 8) {
    asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.v2.b32 {%0,%1}, [%3];}"
        : "+r"(words[0]), "+r"(words[1])
        : "r"(wanted), "l"(from));
  } else {
    static_assert(kBytes % 16 == 0);
    asm("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.nc.v4.b32 {%0,%1,%2,%3}, [%5];}"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "r"(wanted), "l"(from));
    if constexpr (kBytes > 16) {
      load_if<kBytes - 16>(wanted, words + 4, static_cast<const char*>(from) + 16);
    }
  }
}

// Writes kBytes aligned bytes, which no thread of the grid reads.
template <int kBytes>
__device__ void store_if(unsigned wanted, void* to, const uint32_t* words) {
  if constexpr (kBytes == 1) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u8 [%1], %2;}" ::"r"(wanted),
                 "l"(to), "r"(words[0]));
  } else if constexpr (kBytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u16 [%1], %2;}" ::"r"(wanted),
                 "l"(to), "r"(words[0]));
  } else if constexpr (kBytes == 4) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"(wanted),
                 "l"(to), "r"(words[0]));
  } else if constexpr (kBytes == 8) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2,%3};}" ::"r"(wanted),
        "l"(to), "r"(words[0]), "r"(words[1]));
  } else {
    static_assert(kBytes == 16);
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5};}" ::"r"(
            wanted),
        "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
}

__device__ inline void prefetch_to_l2_if(unsigned wanted, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1];}" ::"r"(wanted),
               "l"(from));
}

}  // namespace seqfuse::cuda
