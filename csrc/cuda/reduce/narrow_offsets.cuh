#pragma once

#include "core/axes.h"

namespace seqfuse::cuda::reduce {

// Turns indices into offsets as Indexer does, but in 32 bits and a quarter of the instructions.
// Each step along an axis adds its stride, less what the faster axes have run through. For axes
// that are_narrow.
template <int N>
__device__ __forceinline__ void narrow_offsets(const Indexer& indexer, uint32_t (&all)[N]) {
  uint32_t rest[N];
  for (int n = 0; n < N; ++n) {
    rest[n] = all[n];
    all[n] *= uint32_t(indexer.levels[0].stride);
  }
#pragma unroll 1
  for (int i = 0; i < indexer.slowest; ++i) {
    const Indexer::Level& level = indexer.levels[i];
    const uint32_t multiplier = uint32_t((level.multiplier - 1) >> 32) + 1;
    const auto carry = uint32_t(indexer.levels[i + 1].stride - level.size * level.stride);
    for (int n = 0; n < N; ++n) {
      rest[n] = (__umulhi(rest[n], multiplier) + rest[n]) >> level.shift;
      all[n] += rest[n] * carry;
    }
  }
}

}  // namespace seqfuse::cuda::reduce
