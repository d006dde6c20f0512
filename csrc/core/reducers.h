// The arithmetic of every reduction.
//
// Kernels fold a short batch of elements in their accumulator type, which is fast, and add that
// partial result to a total of a wider range. A partial that may have overflowed or underflowed is
// not trusted: its elements are then added to the total one by one.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/inline.h"

namespace seqfuse::reduce {

enum class Fold : uint8_t { kSum, kMagnitudes, kSquares, kLargest, kPowers };

// The result is the fold's total over `divisor`, or the total's square root.
struct Reduction {
  Fold fold = Fold::kSum;
  bool takes_root = false;
  bool is_precise = false;  // float32 partials are not accurate enough
  double divisor = 1, reciprocal = 1;
  double order = 2;  // of kPowers, whose result is the norm of that order
};

// V is float or double, or a CPU's vector of them.
template <class V>
SEQFUSE_INLINE V magnitude(V x) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::fabs(x);
  } else {
    return x < 0 ? -x : x;
  }
}

// Keeps a NaN on either side.
template <class V>
SEQFUSE_INLINE V larger(V a, V b) {
  return ((b > a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
}

// Any fold but kPowers. Zero is the identity of each, so kernels pad with it.
template <Fold kTuned>
struct TunedReducer {
  static constexpr Fold kFold = kTuned;

  template <class V>
  static SEQFUSE_INLINE V term(V x) {
    return kFold == Fold::kSquares ? x * x : (kFold == Fold::kSum ? x : magnitude(x));
  }
  template <class V>
  static SEQFUSE_INLINE V join(V a, V b) {
    return kFold == Fold::kLargest ? larger(a, b) : a + b;
  }
  // A bool, or a mask of lanes, for a partial in type Real.
  template <class Real, class V>
  static SEQFUSE_INLINE auto trusts(V partial) {
    if constexpr (kFold == Fold::kLargest) partial = V{};
    // Leaves a float64 total room for 2^63 partials.
    auto fits = magnitude(partial) <= Real(std::is_same_v<Real, float> ? FLT_MAX : 0x1p900);
    // Above this, the squares that underflowed are far below the partial's last place.
    const Real least = std::is_same_v<Real, float> ? 0x1p-80 : 0x1p-900;
    return kFold == Fold::kSquares ? decltype(fits)(fits & (partial >= least)) : fits;
  }
};

using Sum = TunedReducer<Fold::kSum>;
using Magnitudes = TunedReducer<Fold::kMagnitudes>;
using Squares = TunedReducer<Fold::kSquares>;

// Whether partials in type Real are accurate enough for the result.
template <class Reducer, class Real>
SEQFUSE_INLINE bool is_accurate(const Reduction& how) {
  return std::is_same_v<Real, double> || Reducer::kFold == Fold::kLargest || !how.is_precise;
}

// Calls `body(reducer)` for any fold but kPowers.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
SEQFUSE_INLINE void with_reducer(Fold fold, Body&& body) {
  if (fold == Fold::kSquares) return body(Squares{});
  if (fold == Fold::kSum) return body(Sum{});
  if (fold == Fold::kMagnitudes) return body(Magnitudes{});
  body(TunedReducer<Fold::kLargest>{});
}

// The total of float32 and narrower elements: their squares are well inside float64's range.
struct NarrowTotal {
  double medium = 0;

  template <class Reducer>
  SEQFUSE_INLINE void add(double x) {
    medium = Reducer::join(medium, Reducer::term(x));
  }

  SEQFUSE_INLINE void merge(const Reduction& how, const NarrowTotal& other) {
    medium = how.fold == Fold::kLargest ? larger(medium, other.medium) : medium + other.medium;
  }

  SEQFUSE_INLINE double finish(const Reduction& how) const {
    if (how.takes_root) return std::sqrt(medium);
    return how.is_precise ? medium / how.divisor : medium * how.reciprocal;
  }
};

// The total of float64 elements, after Blue (1978): huge and tiny ones are scaled by 2^-600 and
// 2^600, and summed apart.
struct WideTotal : NarrowTotal {
  static constexpr double kUp = 0x1p600, kDown = 0x1p-600;
  double huge = 0, tiny = 0;

  template <class Reducer>
  SEQFUSE_INLINE void add(double x) {
    constexpr bool kSquared = Reducer::kFold == Fold::kSquares;
    if (Reducer::kFold != Fold::kLargest && magnitude(x) > 0x1p450) {
      huge += Reducer::term(x * kDown);
    } else if (kSquared && magnitude(x) < 0x1p-450) {
      tiny += Reducer::term(x * kUp);
    } else {
      NarrowTotal::add<Reducer>(x);
    }
  }

  SEQFUSE_INLINE void merge(const Reduction& how, const WideTotal& other) {
    NarrowTotal::merge(how, other);
    huge += other.huge;
    tiny += other.tiny;
  }

  SEQFUSE_INLINE double finish(const Reduction& how) const {
    // The total is value * unit, or value * unit² for squares.
    const bool squared = how.fold == Fold::kSquares;
    double value = medium, unit = 1;
    if (huge != 0) {
      value = huge + medium * kDown * (squared ? kDown : 1);
      unit = kUp;
    } else if (tiny != 0) {
      value = medium == 0 ? tiny : medium + tiny * kDown * kDown;
      unit = medium == 0 ? kDown : 1;
    }
    return NarrowTotal{value}.finish(how) * unit * (squared && !how.takes_root ? unit : 1);
  }
};

template <class Real>
using TotalOf = std::conditional_t<std::is_same_v<Real, double>, WideTotal, NarrowTotal>;

}  // namespace seqfuse::reduce
