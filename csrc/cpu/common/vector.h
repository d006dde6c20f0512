// Vectors of one register, on the vector extensions of GCC and Clang: arithmetic, bit operations
// and comparisons work lane by lane, also with a scalar on one side, and `v[i]` is a lane.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/inline.h"
#include "cpu/common/isa.h"

#if defined(SEQFUSE_AVX512) || defined(SEQFUSE_AVX2)
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// Before a short loop over an array of vectors, which stays in registers only if it is unrolled.
#define SEQFUSE_UNROLL _Pragma("GCC unroll 16")

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

template <class T>
constexpr int kLanes = vector_bytes(kIsa) / static_cast<int>(sizeof(T));

template <class T, int lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(lanes * sizeof(T))));  // NOLINT(modernize-use-using)
};

template <class T, int lanes = kLanes<T>>
using Vec = typename VectorOf<T, lanes>::Type;

template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
concept Vector = !std::is_class_v<V> && !std::is_pointer_v<V> && requires(V v) {
  v[0] + v;
};

template <Vector V>
constexpr int kLanesOf = sizeof(V) / sizeof(Lane<V>);

// The signed integer as wide as T.
template <class T>
using IntegerLike = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// Integer lanes that match Vec<T>. A comparison gives one: all ones where it holds.
template <class T>
using IntVec = Vec<IntegerLike<T>>;

template <class To, class From>
SEQFUSE_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// static_cast<To> on every lane.
template <class To, Vector V>
SEQFUSE_INLINE Vec<To, kLanesOf<V>> convert(V v) {
  return __builtin_convertvector(v, Vec<To, kLanesOf<V>>);
}

// As `convert`, which GCC would do lane by lane for bytes.
template <class To, Vector V>
SEQFUSE_INLINE Vec<To> widen_integers(V narrow) {
#ifdef SEQFUSE_AVX2
  if constexpr (sizeof(Lane<V>) == 1 && sizeof(To) == 4) {
    return bit_cast<Vec<To>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(narrow))));
  }
#endif
  return convert<To>(narrow);
}

template <class T>
SEQFUSE_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Adding zero would lose the sign of -0.
}

// 0, 1, 2, ...
template <class T>
SEQFUSE_INLINE Vec<T> iota() {
  return []<int... lane>(std::integer_sequence<int, lane...>) {
    return Vec<T>{static_cast<T>(lane)...};
  }
  (std::make_integer_sequence<int, kLanes<T>>{});
}

template <Vector Mask, Vector V>
SEQFUSE_INLINE V select(Mask mask, V if_set, V otherwise) {
  return mask ? if_set : otherwise;
}

// Both give `b` where either is NaN.
template <Vector V>
SEQFUSE_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <Vector V>
SEQFUSE_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <Vector V>
SEQFUSE_INLINE auto is_nan(V v) {
  return v != v;  // NOLINT(misc-redundant-expression)
}

// For floating-point lanes.
template <Vector V>
SEQFUSE_INLINE V abs(V v) {
  using Integer = IntegerLike<Lane<V>>;
  return bit_cast<V>(bit_cast<Vec<Integer, kLanesOf<V>>>(v) & std::numeric_limits<Integer>::max());
}

// Lanes [first, first + count) of `v`.
template <int first, int count, Vector V>
SEQFUSE_INLINE Vec<Lane<V>, count> slice(V v) {
  // A memcpy would keep `v` in memory, also in the loop that computes it.
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return __builtin_shufflevector(v, v, (first + lane)...);
  }
  (std::make_integer_sequence<int, count>{});
}

// Combines the upper half with the lower until one lane is left: a fixed order.
template <Vector V, class Combine>
SEQFUSE_INLINE Lane<V> reduce_lanes(V v, Combine combine) {
  if constexpr (constexpr int half = kLanesOf<V> / 2; half == 1) {
    return combine(v, V{v[1], v[0]})[0];
  } else {
    return reduce_lanes(combine(slice<0, half>(v), slice<half, half>(v)), combine);
  }
}

template <Vector V>
SEQFUSE_INLINE Lane<V> sum_lanes(V v) {
  return reduce_lanes(v, [](auto a, auto b) { return a + b; });
}

// These two may drop a NaN; test for one with any_lane(is_nan(v)).
template <Vector V>
SEQFUSE_INLINE Lane<V> min_lanes(V v) {
  return reduce_lanes(v, [](auto a, auto b) { return min(a, b); });
}

template <Vector V>
SEQFUSE_INLINE Lane<V> max_lanes(V v) {
  return reduce_lanes(v, [](auto a, auto b) { return max(a, b); });
}

template <Vector Mask>
SEQFUSE_INLINE bool any_lane(Mask mask) {
  return reduce_lanes(mask, [](auto a, auto b) { return a | b; }) != 0;
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
