#pragma once

#include "cpu/common/memory.h"

namespace seqfuse::cpu {

// Before a convolution or a pooling writes a result, which may be null. glibc maps a block of 32
// MiB or more afresh each time, and its page faults take several times as long as the op. It mostly
// reuses smaller ones, and there the advice measured slower.
inline void prepare_pages(void* result, int64_t bytes) {
  if (result != nullptr && bytes >= 32 << 20) advise_huge_pages(result, bytes);
}

}  // namespace seqfuse::cpu
