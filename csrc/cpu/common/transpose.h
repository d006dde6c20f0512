// Moves between lanes.
#pragma once

#include <utility>

#include "cpu/common/vector.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

// Seen as rows of 2 x 2 blocks of `size` lanes, `upper` and `lower` swap their off-diagonal blocks.
template <int size, Vector V, int... lane>
SEQFUSE_INLINE void swap_blocks(V& upper, V& lower, std::integer_sequence<int, lane...> /*lanes*/) {
  constexpr int kCount = kLanesOf<V>;
  const V first =
      __builtin_shufflevector(upper, lower, (lane & size ? kCount + lane - size : lane)...);
  lower = __builtin_shufflevector(upper, lower, (lane & size ? kCount + lane : lane + size)...);
  upper = first;
}

// Lane j of vector i becomes lane i of vector j.
template <int size = 1, Vector V, int count>
SEQFUSE_INLINE void transpose(V (&square)[count]) {
  static_assert(count == kLanesOf<V>);
  SEQFUSE_UNROLL for (int i = 0; i < count; ++i) {
    if ((i & size) == 0) {
      swap_blocks<size>(square[i], square[i + size], std::make_integer_sequence<int, count>{});
    }
  }
  if constexpr (2 * size < count) transpose<2 * size>(square);
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
