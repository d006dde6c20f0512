// The formulas of core/reduce_formulas.h on vectors.
#pragma once

#include "cpu/common/vector_math.h"
#include "cpu/reduce/kernels.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// Out of line, as every dtype's loops call it.
template <Vector V>
[[gnu::noinline]] V power_slopes(V x, V norm, double order) {
  const V slopes = sign(x) * power_of_ratio(abs(x), norm, order - 1);
  return select(x == 0, V{}, select(norm == 0, V{}, slopes));
}

template <Formula kFormula, Vector V>
SEQFUSE_INLINE V evaluate_lanes(V x, V y, V g, double order) {
  if constexpr (kFormula == Formula::kPower) {
    return power_slopes(x, y, order) * g;
  } else {
    return evaluate<kFormula>(x, y, g, order);
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce
