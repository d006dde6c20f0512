// A probability as mantissa * 2^exponent, the exponent being a floating-point integer of its own.
// It never underflows, and unlike a logarithm it keeps its relative accuracy however small it gets,
// as long as the exponent is exact: down to 2^-(2^24) in float32. Below that it rounds as a
// logarithm does.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>

#include "core/inline.h"

namespace seqfuse {

template <class Real>
struct WideFormat {
  static constexpr bool kIsFloat = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kIsFloat, uint32_t, uint64_t>;
  static constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  static constexpr Bits kFractionMask = (Bits{1} << kFractionBits) - 1;
  static constexpr Bits kBitsOfOne = Bits{kBias} << kFractionBits;
  // The exponent of zero. It is finite, so that differences are never NaN, and 32 can be added.
  static constexpr Real kFloor = kIsFloat ? -1e37 : -1e306;
  // Smaller powers of two may be flushed to 0, which keeps denormals out of the mantissas.
  static constexpr Real kFlushBelow = kIsFloat ? -100 : -900;
  // ln 2 in two parts, the first so short that its product with an exponent is exact.
  static constexpr Real kLn2High = kIsFloat ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr Real kLn2Low = kIsFloat ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;
  static constexpr int kExpTerms = kIsFloat ? 7 : 13;
};

// The operations under Wide, on one number. Each is exact or correctly rounded, so a CPU and a GPU
// get the same bits. Backends have their own, for vectors or for speed.
template <class Scalar>
struct ScalarWideMath {
  using Real = Scalar;
  using Value = Scalar;
  using Format = WideFormat<Real>;
  using Bits = typename Format::Bits;

  template <class To, class From>
  static SEQFUSE_INLINE To reinterpret(From from) {
    To to;
    std::memcpy(&to, &from, sizeof(to));
    return to;
  }

  static SEQFUSE_INLINE Value constant(Real value) { return value; }
  static SEQFUSE_INLINE Value fma(Value a, Value b, Value c) { return std::fma(a, b, c); }
  // Like fma, for a sum that cancels: a float32 product must not be rounded.
  static SEQFUSE_INLINE Value fused(Value a, Value b, Value c) { return std::fma(a, b, c); }
  static SEQFUSE_INLINE Value round(Value value) { return std::rint(value); }

  // `b` where `a` is NaN.
  static SEQFUSE_INLINE Value max(Value a, Value b) {
#ifdef __CUDA_ARCH__
    return ::fmax(a, b);
#else
    return a > b ? a : b;
#endif
  }

  // For an integer of at most 64.
  static SEQFUSE_INLINE Value power_of_two(Value n) {
    constexpr Real kShifter = Real(Bits{1} << Format::kFractionBits) + Format::kBias;
    const Bits bits = reinterpret<Bits>(n + kShifter) << Format::kFractionBits;
    return n < Format::kFlushBelow ? 0 : reinterpret<Real>(bits);
  }

  // A positive normal number is significand * 2^binade, with the significand in [1, 2).
  static SEQFUSE_INLINE Value significand(Value value) {
    return reinterpret<Real>((reinterpret<Bits>(value) & Format::kFractionMask) |
                             Format::kBitsOfOne);
  }
  static SEQFUSE_INLINE Value binade(Value value) {
    return Real(int(reinterpret<Bits>(value) >> Format::kFractionBits) - Format::kBias);
  }
};

// Sums and products leave the mantissa to drift, which keeps them short: call normalized() after at
// most 16 of each.
template <class Math>
struct alignas(sizeof(typename Math::Value) <= 8 ? 2 * sizeof(typename Math::Value)
                                                 : alignof(typename Math::Value)) Wide {
  using Real = typename Math::Real;
  using Value = typename Math::Value;
  using Format = WideFormat<Real>;

  Value mantissa;
  Value exponent;

  static SEQFUSE_INLINE Wide zero() { return {Math::constant(1), Math::constant(Format::kFloor)}; }
  static SEQFUSE_INLINE Wide one() { return {Math::constant(1), Math::constant(0)}; }

  // e^score for score <= 0; zero for NaN.
  static SEQFUSE_INLINE Wide exp(Value score) {
    return exp_of(score, [](Value rest) { return rest; });
  }

  // e^(score - shift) for score <= shift. Far below the shift, the difference would round away much
  // of the result: what it loses is found by Fast2Sum, and put back.
  static SEQFUSE_INLINE Wide exp(Value score, Value shift) {
    const Value lower = score < -shift ? score : -shift, upper = Math::max(score, -shift);
    const Value difference = score - shift, lost = upper - (difference - lower);
    return exp_of(difference, [&](Value rest) { return rest + lost; });
  }

  friend SEQFUSE_INLINE Wide operator*(const Wide& a, const Wide& b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }

  friend SEQFUSE_INLINE Wide operator+(const Wide& a, const Wide& b) {
    const Value top = Math::max(a.exponent, b.exponent);
    return {a.mantissa * Math::power_of_two(a.exponent - top) +
                b.mantissa * Math::power_of_two(b.exponent - top),
            top};
  }

  template <class Mask>
  static SEQFUSE_INLINE Wide select(Mask mask, const Wide& a, const Wide& b) {
    return {mask ? a.mantissa : b.mantissa, mask ? a.exponent : b.exponent};
  }

  SEQFUSE_INLINE Wide normalized() const {
    return {Math::significand(mantissa),
            Math::max(exponent + Math::binade(mantissa), Math::constant(Format::kFloor))};
  }

  // This over 2^unit, as a plain number, for a ratio that is not far above 1.
  SEQFUSE_INLINE Value in_units_of(Value unit) const {
    const Value shift = exponent - unit;
    return mantissa * Math::power_of_two(shift < Real(64) ? shift : Math::constant(64));
  }

  SEQFUSE_INLINE auto is_zero() const { return exponent < Format::kFloor / 2; }

  SEQFUSE_INLINE double log() const {
    if (is_zero()) return -std::numeric_limits<double>::infinity();
    return double(exponent) * std::numbers::ln2 + std::log(double(mantissa));
  }

 private:
  template <class Correct>
  static SEQFUSE_INLINE Wide exp_of(Value score, const Correct& correct) {
    score = Math::max(score, Math::constant(Format::kFloor * std::numbers::ln2_v<Real>));
    const Value exponent = Math::round(score * std::numbers::log2e_v<Real>);
    Value rest = Math::fused(exponent, Math::constant(-Format::kLn2High), score);
    rest = correct(Math::fma(exponent, Math::constant(-Format::kLn2Low), rest));
    // Once the exponent is rounded, the rest is noise.
    rest = rest * rest < Real(0.5) ? rest : Math::constant(0);
    return {taylor<0>(rest, 1), exponent};
  }

  template <int kTerm>
  static SEQFUSE_INLINE Value taylor(Value x, double coefficient) {
    if constexpr (kTerm == Format::kExpTerms) {
      return Math::constant(Real(coefficient));
    } else {
      return Math::fma(taylor<kTerm + 1>(x, coefficient / (kTerm + 1)), x,
                       Math::constant(Real(coefficient)));
    }
  }
};

template <class Real>
using ScalarWide = Wide<ScalarWideMath<Real>>;

}  // namespace seqfuse
