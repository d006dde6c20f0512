// A rectangle of a bundle's planes, in float or double with the channels last. Loading and storing
// it deal with every dtype and layout.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/common/plane_view.h"
#include "cpu/common/window_axis.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

template <class Real>
struct TilePixel {
  Vec<Real> vectors[kBundle];
};

struct Region {
  Interval rows, columns;
};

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

  // Spare lanes get zeros, and spare vectors nothing. Real is the dtype's accumulator.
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
