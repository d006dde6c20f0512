// The loads that simd.h lacks: ahead of a stream, strided, and between float and double lanes.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "cpu/common/simd.h"
#include "cpu/reduce/kernels.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// Asks for memory this far ahead of a stream, which the hardware's prefetcher drops at each page.
constexpr int64_t kBytesAhead = 4096;

SEQFUSE_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + bytes_ahead;  // may lie outside
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

// For a stream that is read kCount elements at a time.
template <int64_t kCount, class T>
SEQFUSE_INLINE void prefetch_stream(const T* from) {
  SEQFUSE_UNROLL
  for (size_t line = 0; line < kCount * sizeof(T); line += 64) prefetch(from, kBytesAhead + line);
}

// The lower (0) or the upper (1) half of the lanes. GCC converts a slice in several pieces.
template <int kHalf>
SEQFUSE_INLINE Vec<double> as_doubles(Vec<float> x) {
  const auto all = __builtin_convertvector(x, Vec<double, kLanes<float>>);
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return __builtin_shufflevector(all, all, (kHalf * kLanes<double> + lane)...);
  }
  (std::make_integer_sequence<int, kLanes<double>>{});
}

// The elements from `first` to `count`, fewer than a vector, in any lanes. The others are 0.
template <class T>
SEQFUSE_INLINE Vec<Widened<T>> load_rest(const T* from, int64_t first, int64_t count) {
  constexpr int kStep = kLanes<Widened<T>>;
  if (kIsa == Isa::kAvx512 || count < kStep) return load(from + first, count - first);
  // Without masks, a whole vector is much faster.
  using Integer = IntegerLike<Widened<T>>;
  const auto is_new = iota<Integer>() >= static_cast<Integer>(kStep - (count - first));
  return select(is_new, load(from + count - kStep), Vec<Widened<T>>{});
}

// A vector of elements that lie `stride` apart.
template <class T>
SEQFUSE_INLINE Vec<Widened<T>> load_strided(const T* from, int64_t stride) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
    return widen<T>(Stored<T>{bit_cast<Lane<Stored<T>>>(from[lane * stride])...});
  }
  (std::make_integer_sequence<int, kLanes<Widened<T>>>{});
}

// As `load`, into lanes of type Real.
template <class Real, class T>
SEQFUSE_INLINE Vec<Real> load_as(const T* from, int64_t count) {
  if constexpr (std::is_same_v<Widened<T>, Real>) {
    return load(from, count);
  } else if constexpr (std::is_same_v<Real, double>) {
    return as_doubles<0>(load(from, count));
  } else {
    const int64_t half = std::min<int64_t>(count, kLanes<double>);
    const auto lower = convert<float>(load(from, count));
    const auto upper = convert<float>(load(from + half, count - half));
    return [&]<int... lane>(std::integer_sequence<int, lane...>) {
      return __builtin_shufflevector(lower, upper, lane...);
    }
    (std::make_integer_sequence<int, kLanes<float>>{});
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce
