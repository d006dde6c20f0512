#pragma once

#include "core/inline.h"

namespace seqfuse {

// For value >= 0 and divisor > 0.
template <class A, class B>
SEQFUSE_INLINE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
SEQFUSE_INLINE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace seqfuse
