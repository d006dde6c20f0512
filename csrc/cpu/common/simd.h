// Vectors (vector.h), the 16-bit types (half.h), and loads and stores at any alignment. Float16
// and BFloat16 elements are float lanes in a register; other types stay what they are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/common/half.h"
#include "cpu/common/vector.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class T>
using Widened = std::conditional_t<kIsHalf<T>, float, T>;

// The bits that one load or store of T elements moves.
template <class T>
using Stored = std::conditional_t<kIsHalf<T>, HalfBits, Vec<Widened<T>>>;

template <class T>
SEQFUSE_INLINE Vec<Widened<T>> widen(Stored<T> bits) {
  if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(bits);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16(bits);
  } else {
    return bits;
  }
}

template <class T>
SEQFUSE_INLINE Stored<T> narrow(Vec<Widened<T>> v) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_float16(v);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(v);
  } else {
    return v;
  }
}

// Copies `count` < 2 * piece elements in two overlapping moves, which beats a call of memcpy.
template <class T, int piece = kLanes<Widened<T>> / 2>
SEQFUSE_INLINE void copy_short(void* to, const void* from, int64_t count) {
  if (count >= piece) {
    const size_t rest = (count & (piece - 1)) * sizeof(T);
    __builtin_memcpy(to, from, piece * sizeof(T));
    __builtin_memcpy(static_cast<char*>(to) + rest, static_cast<const char*>(from) + rest,
                     piece * sizeof(T));
  } else if constexpr (piece > 1) {
    copy_short<T, piece / 2>(to, from, count);
  }
}

template <class T>
SEQFUSE_INLINE Vec<Widened<T>> load(const T* from) {
  Stored<T> bits;
  __builtin_memcpy(&bits, from, sizeof(bits));
  return widen<T>(bits);
}

template <class T>
SEQFUSE_INLINE void store(T* to, Vec<Widened<T>> v) {
  const Stored<T> bits = narrow<T>(v);
  __builtin_memcpy(static_cast<void*>(to), &bits, sizeof(bits));
}

// Reads the first `count` >= 0 elements, or a whole vector if there are more; other lanes are 0.
template <class T>
SEQFUSE_INLINE Vec<Widened<T>> load(const T* from, int64_t count) {
  if (count >= kLanes<Widened<T>>) return load(from);
#if defined(SEQFUSE_AVX512)
  const uint64_t mask = (uint64_t{1} << (count * sizeof(T))) - 1;
  if constexpr (kIsHalf<T>) {
    return widen<T>(bit_cast<HalfBits>(_mm256_maskz_loadu_epi8(mask, from)));
  } else {
    return bit_cast<Vec<T>>(_mm512_maskz_loadu_epi8(mask, from));
  }
#else
#if defined(SEQFUSE_AVX2)
  if constexpr (sizeof(T) >= 4) {
    const auto mask =
        bit_cast<__m256i>(iota<IntegerLike<T>>() < static_cast<IntegerLike<T>>(count));
    return bit_cast<Vec<T>>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
#endif
  Stored<T> bits{};
  copy_short<T>(&bits, from, count);
  return widen<T>(bits);
#endif
}

// The same with `fill` in the other lanes.
template <class T>
SEQFUSE_INLINE Vec<Widened<T>> load(const T* from, int64_t count, Widened<T> fill) {
  if (count >= kLanes<Widened<T>>) return load(from);
  using Integer = IntegerLike<Widened<T>>;
  return select(iota<Integer>() < static_cast<Integer>(count), load(from, count), splat(fill));
}

// Writes the first `count` >= 0 lanes, or all if there are fewer.
template <class T>
SEQFUSE_INLINE void store(T* to, Vec<Widened<T>> v, int64_t count) {
  if (count >= kLanes<Widened<T>>) return store(to, v);
  const Stored<T> bits = narrow<T>(v);
#if defined(SEQFUSE_AVX512)
  const uint64_t mask = (uint64_t{1} << (count * sizeof(T))) - 1;
  if constexpr (kIsHalf<T>) {
    _mm256_mask_storeu_epi8(to, mask, bit_cast<__m256i>(bits));
  } else {
    _mm512_mask_storeu_epi8(to, mask, bit_cast<__m512i>(bits));
  }
#else
  copy_short<T>(to, &bits, count);
#endif
}

template <class T>
SEQFUSE_INLINE Widened<T> load_one(const T* from) {
  if constexpr (kIsHalf<T>) {
    return widen<T>(HalfBits{from->bits})[0];
  } else {
    return *from;
  }
}

template <class T>
SEQFUSE_INLINE void store_one(T* to, Widened<T> value) {
  if constexpr (kIsHalf<T>) {
    to->bits = narrow<T>(Vec<float>{value})[0];
  } else {
    *to = value;
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
