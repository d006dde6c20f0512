// exp, log, sigmoid and tanh on float and double vectors: within 4 units in the last place, and
// as the standard library's for infinities and NaN.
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
  static constexpr int kLogTerms = kIsFloat ? 4 : 10;
};

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }
constexpr double inverse_odd(int n) { return 1.0 / (2 * n + 1); }

// The sum of coefficient(n) * x^(n - first) over first <= n <= last.
template <auto coefficient, int first, int last, Vector V>
SEQFUSE_INLINE V polynomial(V x) {
  constexpr auto constant = static_cast<Lane<V>>(coefficient(first));
  if constexpr (first == last) {
    return splat(constant);
  } else {
    return polynomial<coefficient, first + 1, last>(x) * x + constant;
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
  return {n, polynomial<inverse_factorial, 2, F::kExpTerms>(r) * (r * r) + r};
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

// With x = 2^n m and m near 1, log m = 2 artanh((m - 1) / (m + 1)).
template <Vector V>
SEQFUSE_INLINE V log(V x) {
  using Real = Lane<V>;
  using F = math_detail::Format<Real>;
  using Limits = std::numeric_limits<Real>;
  using Integer = IntegerLike<Real>;
  constexpr auto kLowest = __builtin_bit_cast(Integer, std::numbers::sqrt2_v<Real> / 2);
  constexpr Integer kOne = Integer{1} << F::kFractionBits;

  const auto is_denormal = x < Limits::min();
  const auto bits = bit_cast<IntVec<Real>>(abs(select(is_denormal, x * Real{kOne}, x))) - kLowest;
  const V m = bit_cast<V>((bits & (kOne - 1)) + kLowest);
  const V offset = select(is_denormal, splat(F::kRounder + F::kFractionBits), splat(F::kRounder));
  const V n = bit_cast<V>((bits >> F::kFractionBits) + bit_cast<Integer>(F::kRounder)) - offset;

  const V s = (m - 1) / (m + 1);
  const V tail = s * s * math_detail::polynomial<math_detail::inverse_odd, 1, F::kLogTerms>(s * s);
  const V finite = n * F::kLn2High + (2 * s + (2 * s * tail + n * F::kLn2Low));
  const V not_positive = select(x == 0, splat(-Limits::infinity()), splat(Limits::quiet_NaN()));
  return select(x > 0, select(x < Limits::infinity(), finite, x), not_positive);
}

// The `Math` of csrc/core.
struct VectorMath {
  template <Vector V>
  static SEQFUSE_INLINE V exp(V x) {
    return cpu::exp(x);
  }
  template <Vector V>
  static SEQFUSE_INLINE V log(V x) {
    return cpu::log(x);
  }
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
