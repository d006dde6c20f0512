// The formulas of core/reduce_formulas.h on vectors.
#pragma once

#include "cpu/common/vector_math.h"
#include "cpu/reduce/kernels.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// Out of line, as every dtype's loops call it.
template <Vector V>
[[gnu::noinline]] V power_slopes(V x, V norm, V g, double order) {
  using Limits = std::numeric_limits<Lane<V>>;
  const V one = V{} + 1, any_powers = power_of_ratio(abs(x), norm, order - 1);
  const V powers = select(x == 0, one, select(norm == 0, one, any_powers));
  V slopes = select(norm == 0, V{}, sign(x) * powers) * g;
  // Whether all powers are in range, as power_slope asks, in one comparison.
  const V least = select(abs(g) <= 1, V{}, splat(Limits::min()));
  if (!any_lane(min(max(powers, least), splat(Limits::max())) != powers)) return slopes;
  for (int i = 0; i < kLanesOf<V>; ++i) slopes[i] = power_slope(x[i], norm[i], g[i], order);
  return slopes;
}

template <Formula kFormula, Vector V>
SEQFUSE_INLINE V evaluate_lanes(V x, V y, V g, double order) {
  if constexpr (kFormula == Formula::kPower) {
    return power_slopes(x, y, g, order);
  } else {
    return evaluate<kFormula>(x, y, g, order);
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce
