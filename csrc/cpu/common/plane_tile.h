// The working form of convolution and pooling on a CPU: a rectangle of many planes, one plane a
// lane, in float or double. Loading and storing it deal with every dtype and layout, so that the
// arithmetic is written once and its control flow is the same for all lanes.
#pragma once

#include <algorithm>
#include <memory>

#include "core/integer.h"
#include "core/window.h"
#include "cpu/common/simd.h"
#include "cpu/common/transpose.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

// Vectors in a pixel of a tile: independent chains of arithmetic that share their bookkeeping.
constexpr int kBundle = 4;

template <class Real>
struct TilePixel {
  Vec<Real> vectors[kBundle];
};

struct Interval {
  int64_t first = 0, end = 0;

  int64_t size() const { return std::max<int64_t>(end - first, 0); }
};

struct Region {
  Interval rows, columns;
};

// The planes of a tile. Vector v has `lanes[v]` neighbouring channels of one sample, or none.
struct Bundle {
  int64_t sample[kBundle], channel[kBundle];
  int lanes[kBundle];

  static int64_t count(const WindowProblem& problem, int width) {
    return ceil_div(problem.batch * ceil_div(problem.channels, width), kBundle);
  }

  bool is_full(int width) const { return *std::min_element(lanes, lanes + kBundle) == width; }

  Bundle(const WindowProblem& problem, int width, int64_t index) {
    const int64_t groups = ceil_div(problem.channels, width);
    for (int v = 0; v < kBundle; ++v) {
      const int64_t vector = index * kBundle + v;
      const bool exists = vector < problem.batch * groups;
      sample[v] = exists ? vector / groups : 0;
      channel[v] = exists ? vector % groups * width : 0;
      lanes[v] =
          exists ? static_cast<int>(std::min<int64_t>(width, problem.channels - channel[v])) : 0;
    }
  }
};

// How elements become lanes and back. Integers ride in the lanes as bits.
template <class T, class Real>
struct LaneCodec {
  static SEQFUSE_INLINE Vec<Real> read(const T* from, int64_t count) {
    if constexpr (std::is_integral_v<T>) {
      Vec<T, kLanes<Real>> narrow{};
      copy(&narrow, from, count);
      return bit_cast<Vec<Real>>(widen_integers<IntegerLike<Real>>(narrow));
    } else {
      return load(from, count);
    }
  }

  static SEQFUSE_INLINE void write(T* to, Vec<Real> lanes, int64_t count) {
    if constexpr (std::is_integral_v<T>) {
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

// A bundle's vectors, in a tile or in a tensor whose channels are last.
template <class T, class Real>
struct PlaneView {
  using Codec = LaneCodec<std::remove_const_t<T>, Real>;

  T* planes[kBundle];
  PixelGrid grid;

  // For a full bundle.
  static PlaneView of(T* tensor, const ImageStrides& strides, const Bundle& bundle) {
    PlaneView view{{}, {0, strides.row, strides.column}};
    for (int v = 0; v < kBundle && tensor != nullptr; ++v) {
      view.planes[v] = tensor + strides.offset(bundle.sample[v], bundle.channel[v], 0, 0);
    }
    return view;
  }

  SEQFUSE_INLINE Vec<Real> read(int64_t at, int v) const {
    return Codec::read(planes[v] + at, kLanes<Real>);
  }
  SEQFUSE_INLINE void write(int64_t at, int v, Vec<Real> lanes) const {
    Codec::write(planes[v] + at, lanes, kLanes<Real>);
  }
};

// Small windows read each element so few times that copying it to a tile would not pay.
template <class Real>
bool works_in_place(const WindowProblem& problem, const Bundle& bundle) {
  return problem.input_channels_last && problem.output_channels_last && problem.multiplier == 1 &&
         problem.taps() <= 16 && bundle.is_full(kLanes<Real>);
}

template <class Real>
class Tile {
 public:
  // The contents are undefined afterwards.
  void cover(const Region& region) {
    region_ = region;
    if (size() <= capacity_) return;
    capacity_ = size();
    pixels_.reset(new TilePixel<Real>[capacity_]);
  }

  const Region& region() const { return region_; }
  int64_t pitch() const { return region_.columns.size(); }
  int64_t size() const { return region_.rows.size() * pitch(); }
  TilePixel<Real>* data() const { return pixels_.get(); }

  // T is Real, or for positions the integer of its size.
  template <class T = Real>
  PlaneView<T, Real> view() const {
    constexpr int64_t kColumn = kBundle * kLanes<Real>;
    const int64_t row = pitch() * kColumn;
    PlaneView<T, Real> view{
        {}, {-region_.rows.first * row - region_.columns.first * kColumn, row, kColumn}};
    for (int v = 0; v < kBundle && size() > 0; ++v)
      view.planes[v] = reinterpret_cast<T*>(&data()->vectors[v]);
    return view;
  }

  // Lanes without a plane get zeros. Real is the dtype's accumulator.
  void load(Dtype dtype, const void* tensor, const ImageStrides& strides, const Bundle& bundle);
  void store(Dtype dtype, void* tensor, const ImageStrides& strides, const Bundle& bundle) const;

  // Pooling's positions, bytes or int32, which ride in the lanes as the bits of an IntVec.
  void load_positions(bool are_bytes, const void* tensor, const ImageStrides& strides,
                      const Bundle& bundle);
  void store_positions(bool are_bytes, void* tensor, const ImageStrides& strides,
                       const Bundle& bundle) const;

 private:
  Region region_;
  std::unique_ptr<TilePixel<Real>[]> pixels_;
  int64_t capacity_ = 0;
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
