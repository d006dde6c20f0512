// exp, sigmoid and tanh on float and double vectors: within 4 units in the last place, and as
// the standard library's for infinities and NaN.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/common/vector.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {
namespace math_detail {

template <class Real>
struct Format {
  static constexpr bool kIsFloat = std::is_same_v<Real, float>;
  static constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  // Adding it rounds to an integer, which the sum's low bits then hold.
  static constexpr Real kRounder = kIsFloat ? 0x1.8p23 : 0x1.8p52;
  // ln 2 in two parts, the first so short that its product with any exponent is exact.
  static constexpr Real kLn2High = kIsFloat ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr Real kLn2Low = kIsFloat ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;
  // exp is 0 or infinite beyond the first, and tanh rounds to 1 beyond the second.
  static constexpr Real kExpLimit = kIsFloat ? 105 : 750;
  static constexpr Real kTanhLimit = kIsFloat ? 10 : 20;
  static constexpr int kExpTerms = kIsFloat ? 7 : 13;
};

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }

// The sum of x^(n - first) / n! over first <= n <= last.
template <int first, int last, Vector V>
SEQFUSE_INLINE V series(V x) {
  constexpr auto constant = static_cast<Lane<V>>(inverse_factorial(first));
  if constexpr (first == last) {
    return splat(constant);
  } else {
    return series<first + 1, last>(x) * x + constant;
  }
}

// 2^n for an integer n in the range of normal exponents.
template <Vector V>
SEQFUSE_INLINE V power_of_two(V n) {
  using F = Format<Lane<V>>;
  using Bits = Vec<std::make_unsigned_t<IntegerLike<Lane<V>>>>;
  return bit_cast<V>(bit_cast<Bits>(n + (F::kRounder + F::kBias)) << F::kFractionBits);
}

// x * 2^n, for an integer n of up to twice that range.
template <Vector V>
SEQFUSE_INLINE V scale(V x, V n) {
  using F = Format<Lane<V>>;
#ifdef SEQFUSE_AVX512
  if constexpr (F::kIsFloat) {
    return _mm512_scalef_ps(x, n);
  } else {
    return _mm512_scalef_pd(x, n);
  }
#else
  const V half = (n * Lane<V>{0.5} + F::kRounder) - F::kRounder;
  return x * power_of_two(half) * power_of_two(n - half);
#endif
}

// exp(x) = 2^exponent * (1 + fraction)
template <Vector V>
struct SplitExp {
  V exponent, fraction;
};

template <Vector V>
SEQFUSE_INLINE SplitExp<V> split_exp(V x) {
  using F = Format<Lane<V>>;
  const V n = (x * std::numbers::log2e_v<Lane<V>> + F::kRounder) - F::kRounder;
  const V r = (x - n * F::kLn2High) - n * F::kLn2Low;
  return {n, series<2, F::kExpTerms>(r) * (r * r) + r};
}

}  // namespace math_detail

template <Vector V>
SEQFUSE_INLINE V exp(V x) {
  const V limit = splat(math_detail::Format<Lane<V>>::kExpLimit);
  const auto [exponent, fraction] = math_detail::split_exp(max(-limit, min(limit, x)));
  return math_detail::scale(1 + fraction, exponent);
}

// A result in the denormal range may be 0.
template <Vector V>
SEQFUSE_INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

// From e^2|x| - 1, which keeps its relative accuracy near 0.
template <Vector V>
SEQFUSE_INLINE V tanh(V x) {
  using Bits = IntVec<Lane<V>>;
  const V size = abs(x);
  const V limit = splat(math_detail::Format<Lane<V>>::kTanhLimit);
  const auto [exponent, fraction] = math_detail::split_exp(2 * min(limit, size));
  const V power = math_detail::power_of_two(exponent);
  const V grown = power * fraction + (power - 1);
  const Bits sign = bit_cast<Bits>(x) ^ bit_cast<Bits>(size);
  return bit_cast<V>(bit_cast<Bits>(grown / (grown + 2)) | sign);
}

// The `Math` of csrc/core.
struct VectorMath {
  template <Vector V>
  static SEQFUSE_INLINE V sigmoid(V x) {
    return cpu::sigmoid(x);
  }
  template <Vector V>
  static SEQFUSE_INLINE V tanh(V x) {
    return cpu::tanh(x);
  }
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
