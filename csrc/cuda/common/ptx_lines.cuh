// A narrow load that has the L2 cache fetch the whole lines around it.
#pragma once

#include <cstdint>

#if __CUDA_ARCH__ >= 800
#define SEQFUSE_LOAD_LINES "{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.L2::256B"
#else
#define SEQFUSE_LOAD_LINES "{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.L2::128B"
#endif

namespace seqfuse::cuda {

// As load_if, for 2, 4 or 8 bytes.
template <int kBytes>
__device__ void load_with_lines_if(unsigned wanted, uint32_t* words, const void* from) {
  if constexpr (kBytes == 2) {
    asm(SEQFUSE_LOAD_LINES ".u16 %0, [%1];}" : "+r"(words[0]) : "l"(from), "r"(wanted));
  } else if constexpr (kBytes == 4) {
    asm(SEQFUSE_LOAD_LINES ".b32 %0, [%1];}" : "+r"(words[0]) : "l"(from), "r"(wanted));
  } else {
    auto both = uint64_t{words[1]} << 32 | words[0];
    asm(SEQFUSE_LOAD_LINES ".b64 %0, [%1];}" : "+l"(both) : "l"(from), "r"(wanted));
    words[0] = uint32_t(both);
    words[1] = uint32_t(both >> 32);
  }
}

}  // namespace seqfuse::cuda

#undef SEQFUSE_LOAD_LINES
