// The loads that simd.h lacks: ahead of a stream, between float and double lanes, and strided.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "cpu/common/simd.h"
#include "cpu/reduce/kernels.h"

namespace seqfuse::cpu::reduce {
inline namespace SEQFUSE_ISA {

// Asks for memory this far ahead of a stream, which the hardware's prefetcher drops at each page.
constexpr int64_t kBytesAhead = 4096;

SEQFUSE_INLINE void prefetch(const void* from, int64_t bytes_ahead = kBytesAhead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + bytes_ahead;  // may lie outside
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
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

// As `load`, into lanes of type Real.
template <class Real, class T>
SEQFUSE_INLINE Vec<Real> load_as(const T* from, int64_t count = kLanes<Real>) {
  if constexpr (std::is_same_v<Widened<T>, Real>) {
    return load(from, count);
  } else if constexpr (std::is_same_v<Real, double>) {
    return as_doubles<0>(load(from, std::min<int64_t>(count, kLanes<double>)));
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

// Brings rows that run `along` one axis, and follow each other `across` another, to dense ones
// `pitch` apart. May spoil up to a vector after each that no later row covers. `dtype` is no wider
// than Real.
template <class Real>
void widen_patch(const void* data, Dtype dtype, int64_t offset, Axis along, Axis across, Real* to,
                 int64_t pitch) {
  with_dtype(dtype, [&]<class T>() {
    const auto fill = [=](int64_t step, const auto& put) {
      const T* from = static_cast<const T*>(data) + offset;
      for (Real *row = to, *end = to + across.size * pitch; row != end;
           row += pitch, from += across.stride) {
        int64_t i = 0;
        do put(row + i, from + i * along.stride, along.size - i);
        while ((i += step) < along.size);
      }
    };
    if (along.stride == 0) {
      fill(kLanes<Real>,
           [](Real* at, const T* x, int64_t) { store(at, splat<Real>(load_one(x))); });
    } else if (along.stride == 1) {
      fill(kLanes<Real>, [](Real* at, const T* x, int64_t n) { store(at, load_as<Real>(x, n)); });
    } else {
      fill(1, [](Real* at, const T* x, int64_t) { *at = static_cast<Real>(load_one(x)); });
    }
  });
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::reduce
