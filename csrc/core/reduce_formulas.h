// The elementwise side of the reductions: gradients, clipping, and the unreduced squared error.
#pragma once

#include <limits>

#include "core/reducers.h"

namespace seqfuse::reduce {

// Functions of an element x, a second operand y and a weight g.
enum class Formula : uint8_t {
  kProduct,            // x·g·y
  kUnit,               // x/y·g, and 0 where the norm y is 0
  kSign,               // sign(x)·g
  kTie,                // sign(x) where |x| = y, and 0 elsewhere
  kPower,              // sign(x)·(|x|/y)^(order − 1)·g, and 0 where x or y is 0
  kDifference,         // (x − y)·g
  kSquaredDifference,  // (x − y)²
};

// A NaN stays one.
template <class V>
SEQFUSE_INLINE V sign(V x) {
  const V one = V{} + 1;
  return x > 0 ? one : (x < 0 ? -one : x);
}

// On a GPU, a zero dividend would take the slow path of division.
template <class V>
SEQFUSE_INLINE V quotient(V x, V y) {
#ifdef __CUDA_ARCH__
  const V unless_zero = (x == 0 ? 1 : x) / y;
  return x == 0 && y == y ? x : unless_zero;
#else
  return x / y;
#endif
}

// Out of line, or each element of a vector would get its own copy of pow.
template <class Real, class Order>
#ifdef __CUDACC__
__host__ __device__ __noinline__
#endif
    Real
    power_slope(Real x, Real norm, Real g, Order order) {
  if (x == 0 || norm == 0) return 0 * g;
  const Real ratio = magnitude(x) / norm;
  using Limits = std::numeric_limits<Real>;
  if (ratio >= Limits::min() && ratio <= Limits::max()) {
    const auto power = Real(std::pow(ratio, order - 1));
    const bool is_in_range =
        power <= Limits::max() && (power >= Limits::min() || magnitude(g) <= 1);
    if (is_in_range) return sign(x) * power * g;
  }
  // The product may fit where the ratio or the power does not.
  const auto log = [](double value) { return std::log2(magnitude(value)); };
  return sign(x) * sign(g) * Real(std::exp2((double{order} - 1) * (log(x) - log(norm)) + log(g)));
}

template <Formula kFormula, class V, class Real>
SEQFUSE_INLINE V evaluate(V x, V y, V g, [[maybe_unused]] Real order) {
  if constexpr (kFormula == Formula::kProduct) {
    return x * g * y;
  } else if constexpr (kFormula == Formula::kUnit) {
    return y == 0 ? V{} : quotient(x, y) * g;
  } else if constexpr (kFormula == Formula::kSign) {
    return sign(x) * g;
  } else if constexpr (kFormula == Formula::kTie) {
    return ((magnitude(x) == y) | (x != x)) ? sign(x) : V{};  // NOLINT(misc-redundant-expression)
  } else if constexpr (kFormula == Formula::kDifference) {
    return magnitude(x - y) < V{} + INFINITY ? (x - y) * g : x * g - y * g;
  } else if constexpr (kFormula == Formula::kSquaredDifference) {
    return (x - y) * (x - y);
  } else {
    return power_slope(x, y, g, order);
  }
}

template <Formula kFormula>
using FormulaTag = std::integral_constant<Formula, kFormula>;

// Calls `body(FormulaTag<formula>)`. Only those of a list, without `kAndDifferences`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <bool kAndDifferences, class Body>
SEQFUSE_INLINE void with_formula(Formula formula, Body&& body) {
  using enum Formula;
  if (formula == kProduct) return body(FormulaTag<kProduct>{});
  if (formula == kUnit) return body(FormulaTag<kUnit>{});
  if (formula == kSign) return body(FormulaTag<kSign>{});
  if (formula == kTie) return body(FormulaTag<kTie>{});
  if constexpr (kAndDifferences) {
    if (formula == kDifference) return body(FormulaTag<kDifference>{});
    if (formula == kSquaredDifference) return body(FormulaTag<kSquaredDifference>{});
  }
  body(FormulaTag<kPower>{});
}

}  // namespace seqfuse::reduce
