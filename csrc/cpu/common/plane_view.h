// Convolution and pooling on a CPU work on many planes at once, one plane a lane, so that their
// control flow is the same for all lanes.
#pragma once

#include <algorithm>

#include "core/integer.h"
#include "core/window.h"
#include "cpu/common/simd.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

// Vectors that go together: independent chains of arithmetic that share their bookkeeping.
constexpr int kBundle = 4;

// The planes of a work item. Vector v has `lanes[v]` neighbouring channels of one sample, or none.
// A complete bundle is fastest, so with the channels last, a sample's last vector is filled up with
// `repeated[v]` channels of the one before.
struct Bundle {
  int64_t sample[kBundle], channel[kBundle];
  int lanes[kBundle], repeated[kBundle];

  static int64_t count(const WindowProblem& problem, int width) {
    return ceil_div(problem.batch * ceil_div(problem.channels, width), kBundle);
  }

  Bundle(const WindowProblem& problem, int width, int64_t index) {
    const int64_t groups = ceil_div(problem.channels, width);
    for (int v = 0; v < kBundle; ++v) {
      const int64_t vector = index * kBundle + v;
      const bool exists = vector < problem.batch * groups;
      sample[v] = exists ? vector / groups : 0;
      channel[v] = exists ? vector % groups * width : 0;
      lanes[v] =
          exists ? static_cast<int>(std::min<int64_t>(width, problem.channels - channel[v])) : 0;
      repeated[v] = problem.input_channels_last && v > 0 && channel[v] > 0 ? width - lanes[v] : 0;
      channel[v] -= repeated[v];
      lanes[v] += repeated[v];
    }
  }
};

// How up to kLanes elements become lanes and back.
// Integers ride in the lanes as bits.
template <class T, class Real>
struct LaneCodec {
  static SEQFUSE_INLINE Vec<Real> read(const T* from, int64_t count) {
    if constexpr (std::is_integral_v<T>) {
#ifdef SEQFUSE_AVX512
      if constexpr (sizeof(T) == 1 && sizeof(Real) == 4) {
        return bit_cast<Vec<Real>>(
            _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1U << count) - 1, from)));
      }
#endif
      Vec<T, kLanes<Real>> narrow{};
      copy(&narrow, from, count);
      return bit_cast<Vec<Real>>(widen_integers<IntegerLike<Real>>(narrow));
    } else {
      return load(from, count);
    }
  }

  static SEQFUSE_INLINE void write(T* to, Vec<Real> lanes, int64_t count) {
    if constexpr (std::is_integral_v<T>) {
#ifdef SEQFUSE_AVX512
      if constexpr (sizeof(T) == 1 && sizeof(Real) == 4) {
        return _mm_mask_storeu_epi8(to, (1U << count) - 1,
                                    _mm512_cvtepi32_epi8(bit_cast<__m512i>(lanes)));
      }
#endif
      const auto narrow = convert<T>(bit_cast<IntVec<Real>>(lanes));
      copy(to, &narrow, count);
    } else {
      store(to, lanes, count);
    }
  }

 private:
  static SEQFUSE_INLINE void copy(void* to, const void* from, int64_t count) {
    constexpr int kBytes = kLanes<Real> * sizeof(T);
    if (count >= kLanes<Real>) {
      __builtin_memcpy(to, from, kBytes);
    } else {
      copy_short<T, kLanes<Real> / 2>(to, from, count);
    }
  }
};

// As with_dtype, for a dtype whose accumulator is Real.
template <class Real, class Body>
void with_dtype_of(Dtype dtype, const Body& body) {
  with_dtype(dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Widened<T>, Real>) body.template operator()<T>();
  });
}

// Where pixels lie, in elements.
struct PixelGrid {
  int64_t origin, row, column;

  int64_t at(int64_t y, int64_t x) const { return origin + y * row + x * column; }
};

// A bundle's vectors, in a tile or in a tensor whose channels are last: all of them, each with
// every lane, or one, with any number.
template <class T, class Real, int kVectors = kBundle>
struct PlaneView {
  using Codec = LaneCodec<std::remove_const_t<T>, Real>;

  T* planes[kVectors];
  PixelGrid grid;
  int lanes = kLanes<Real>;

  // Null planes for a null tensor.
  static PlaneView of(T* tensor, const ImageStrides& strides, const Bundle& bundle) {
    PlaneView view{{}, {0, strides.row, strides.column}};
    for (int v = 0; v < kBundle && tensor != nullptr; ++v) {
      view.planes[v] = tensor + strides.offset(bundle.sample[v], bundle.channel[v], 0, 0);
    }
    return view;
  }

  PlaneView<T, Real, 1> single(int v, int count) const { return {{planes[v]}, grid, count}; }

  // `at` may lie outside the tensor.
  SEQFUSE_INLINE void prefetch(int64_t at, int v) const {
    __builtin_prefetch(planes[v] + at, /*rw=*/0, /*locality=*/2);
  }
  SEQFUSE_INLINE Vec<Real> read(int64_t at, int v) const {
    return Codec::read(planes[v] + at, kVectors == 1 ? lanes : kLanes<Real>);
  }
  SEQFUSE_INLINE void write(int64_t at, int v, Vec<Real> values) const {
    Codec::write(planes[v] + at, values, kVectors == 1 ? lanes : kLanes<Real>);
  }
};

// Calls `body(v, views...)`, v being their first vector: once if the bundle is complete, or else
// for each vector that it has. A tile has every lane of those.
template <class Real, class Body, class... Views>
void for_each_slice(const Bundle& bundle, bool is_tile, const Body& body, const Views&... views) {
  const int fewest = *std::min_element(bundle.lanes, bundle.lanes + kBundle);
  if (fewest == kLanes<Real> || (is_tile && fewest > 0)) return body(0, views...);
  for (int v = 0; v < kBundle && bundle.lanes[v] > 0; ++v) {
    body(v, views.single(v, is_tile ? kLanes<Real> : bundle.lanes[v])...);
  }
}

// Small windows read each element so few times that copying it to a tile would not pay.
inline bool works_in_place(const WindowProblem& problem) {
  return problem.input_channels_last && problem.output_channels_last && problem.multiplier == 1 &&
         problem.taps() / problem.rows.stride / problem.columns.stride <= 16;
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
